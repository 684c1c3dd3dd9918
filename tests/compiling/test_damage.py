"""Damaged compiled models get an error that names the cause, and random damage never gets another kind."""

import io
import json
import random
import warnings

import onnx
import pytest

import gpuep
from gpuep.model import context, payload
from tests.compiling.helpers import WEIGHT, check, layer
from tests.selection.helpers import OPENCL


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


def set_attribute(model_path, name, value):
    model = onnx.load(model_path)
    next(each for each in model.graph.node[0].attribute if each.name == name).s = value.encode()
    onnx.save(model, model_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "is truncated"),
        (lambda content: content[:-1], "is truncated"),
        (lambda content: content + b"\n", "is altered"),
        (lambda content: flipped(content, len(content) // 2), "checksum does not match"),
        (lambda content: flipped(content, 9), "format version 257.*Upgrade gpuep"),
        (lambda content: b"<html>" * 20, "no payload of gpuep's"),
    ],
)
def test_a_damaged_payload(damage, cause, compiled):
    side_file, model = compiled
    side_file.write_bytes(damage(side_file.read_bytes()))
    with pytest.raises(gpuep.InvalidGraph, match=f"{side_file.name}.*{cause}"):
        gpuep.InferenceSession(model)


def test_altered_weights(compiled):
    content = compiled[-1].read_bytes()
    compiled[-1].write_bytes(flipped(content, content.index(WEIGHT.tobytes())))
    with pytest.raises(gpuep.InvalidGraph, match="weights are altered"):
        gpuep.InferenceSession(compiled[-1])


def test_a_side_file_that_is_missing_outside_or_another_model_s(compiled):
    side_file, model = compiled
    set_attribute(model, "notes", context.CHECKSUM + "0" * 64)
    with pytest.raises(gpuep.InvalidGraph, match="belongs to another compiled model"):
        gpuep.InferenceSession(model)
    inner = model.parent / "inner" / model.name
    inner.parent.mkdir()
    model.rename(inner)
    with pytest.raises(gpuep.NoSuchFile, match=side_file.name):
        gpuep.InferenceSession(inner)
    for outside in f"../{side_file.name}", str(side_file):
        set_attribute(inner, "ep_cache_context", outside)
        with pytest.raises(gpuep.InvalidGraph, match="folder"):
            gpuep.InferenceSession(inner)


def test_the_context_of_another_program():
    model = layer()
    del model.graph.node[:]
    model.opset_import.add(domain=context.DOMAIN, version=1)
    model.graph.node.append(
        onnx.helper.make_node("EPContext", ["x"], ["y"], domain=context.DOMAIN, source="QNN", ep_cache_context="?")
    )
    with pytest.raises(gpuep.NotImplemented, match="another program has compiled for 'QNN'"):
        gpuep.InferenceSession(model, providers=[OPENCL])


def test_a_side_file_that_is_rewritten_after_loading_is_not_read(compiled):
    session = gpuep.InferenceSession(compiled[-1])
    compiled[0].write_bytes(bytes(compiled[0].stat().st_size + 1))
    check(session)


def mutated(content, chance):
    start = chance.randrange(len(content))
    middle = chance.choice([b"", chance.randbytes(1), chance.randbytes(4), b"\xff" * 9])
    return content[:start] + middle + content[start + chance.choice([0, 1, 1, 4, len(content)]) :]


def test_random_damage_gets_an_error_or_the_right_answer(compiled):
    chance, refused = random.Random(0), 0
    for _ in range(400):
        path = chance.choice([*compiled, compiled[-1]])
        content = path.read_bytes()
        # Most of the model's bytes are weights, which are not where parsing can go wrong.
        parts = content.partition(WEIGHT.tobytes()) if path == compiled[-1] else (content, b"", b"")
        path.write_bytes(
            mutated(parts[0], chance) + parts[1] + parts[2]
            if chance.random() < 0.5 or not parts[2]
            else parts[0] + parts[1] + mutated(parts[2], chance)
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                check(gpuep.InferenceSession(compiled[-1]))
        except gpuep.GpuepError:
            refused += 1
        path.write_bytes(content)
    assert refused > 300


def replaced_part(item, chance):
    """JSON with one of its parts, at any depth, replaced."""
    if item and isinstance(item, list | dict) and chance.random() < 0.9:
        item = item.copy()
        key = chance.choice(list(item) if isinstance(item, dict) else range(len(item)))
        item[key] = replaced_part(item[key], chance)
        return item
    return chance.choice([None, -1, 2**70, 0.5, "", "__import__('os').abort()", [], [[]], {}, {"@": 10**6}, {"@": 0}])


def test_a_payload_with_a_right_checksum_is_still_only_data(compiled):
    """It is loaded and planned but not run: a plan's numbers steer device code, and are trusted like it."""
    side_file, model = compiled
    stored = payload.Payload(io.BytesIO(content := side_file.read_bytes()), 0, len(content), "")
    entries = {name: stored.read(name) for name in stored.manifest["entries"]}
    plan = next(name for name in entries if name.startswith("plans/"))
    chance, refused = random.Random(0), 0
    for _ in range(600):
        changed, manifest = dict(entries), stored.manifest
        match chance.choice(["manifest", "graph", "plan", "plan"]):
            case "manifest":
                manifest = manifest | {(key := chance.choice(list(manifest))): replaced_part(manifest[key], chance)}
            case "graph":
                changed[context.SOURCE] = mutated(entries[context.SOURCE], chance)
            case "plan":
                lines = [json.loads(line) for line in entries[plan].split(b"\n")]
                at = chance.choice([0, 1, 1, 1])
                lines[at] = replaced_part(lines[at], chance)
                changed[plan] = "\n".join(map(json.dumps, lines)).encode()
        with side_file.open("wb") as file:
            checksum = payload.write(file, {name: lambda part=part: part for name, part in changed.items()}, manifest)
        set_attribute(model, "notes", context.CHECKSUM + checksum)
        options = gpuep.SessionOptions()
        options.add_session_config_entry("session.disable_model_compile", "1")
        try:
            with warnings.catch_warnings(action="ignore"):
                gpuep.InferenceSession(model, options).explain(shapes={"x": (3, 32)})
        except gpuep.GpuepError:
            refused += 1
    assert refused > 400
