"""Spoils ONNX's node tests, one attribute, shape or integer at a time. Each must give a result or a gpuep error.

python -m tests.trust.spoiling cpu --count 20000
python -m tests.trust.spoiling oclgrind-gpu --count 500
"""

import argparse
import contextlib
import functools
import random
import sys
from collections import Counter

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

from tests import onnx_nodes
from tests.trust.worker import PATHS, Failure, Refusal, Worker

INTEGERS = (-(2**63), -(2**32) - 1, -100, -3, -2, -1, -1, 0, 0, 1, 2, 3, 5, 100, 2**40 + 1, 2**63 - 1)
FLOATS = (np.nan, np.inf, -np.inf, 0.0, -1.0, 1e-30, 1e30, 3.5)


@functools.cache
def _by_operator():
    """So that an operator with few cases is spoiled as often as one with hundreds."""
    found = {}
    for name, case in sorted(onnx_nodes.cases().items()):
        inputs = onnx_nodes.arrays(case.data_sets[0][0])
        is_small = all(isinstance(each, np.ndarray | np.generic) and each.size < 10_000 for each in inputs)
        if is_small and len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type != "Loop":
            found.setdefault(case.model.graph.node[0].op_type, []).append(name)
    return list(found.values())


def _spoil_attribute(node, chance):
    attribute = chance.choice(node.attribute)
    match attribute.type:
        case AttributeProto.INT:
            attribute.i = chance.choice(INTEGERS)
        case AttributeProto.FLOAT:
            attribute.f = chance.choice(FLOATS)
        case AttributeProto.INTS if attribute.ints and chance.random() < 0.7:
            attribute.ints[chance.randrange(len(attribute.ints))] = chance.choice(INTEGERS)
        case AttributeProto.INTS:
            attribute.ints[:] = chance.choice([[], attribute.ints[1:], [*attribute.ints, 1]])
        case AttributeProto.STRING:
            attribute.s = chance.choice([b"", b"\xff", b"*/ } x"])
        case _:
            node.attribute.remove(attribute)


def _spoil_array(array, chance):
    if array.size and array.dtype.kind in "iuf" and chance.random() < (0.7 if array.size <= 8 else 0.3):
        array = array.copy()
        with np.errstate(all="ignore"):
            number = np.array(chance.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)).astype(array.dtype)
        array.flat[chance.randrange(array.size)] = number
        return array
    if chance.random() < 0.1:
        return np.ones(array.shape, chance.choice([np.float32, np.float64, np.int64, np.int8, bool]))
    shape = list(array.shape)
    if shape and chance.random() < 0.75:
        axis = chance.randrange(len(shape))
        shape[axis] = chance.choice([0, 1, max(shape[axis] - 1, 0), shape[axis] + 1, shape[axis] * 3])
    else:
        shape = chance.choice([shape[1:], shape[:-1], [*shape, 2], [1, *shape]])
    return np.resize(array, shape)


def spoil(seed):
    """The case's name, its model and its feeds."""
    chance = random.Random(seed)
    name = chance.choice(chance.choice(_by_operator()))
    case, model = onnx_nodes.cases()[name], onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, inputs = model.graph, onnx_nodes.arrays(case.data_sets[0][0])
    feeds = {info.name: np.asarray(array) for info, array in zip(graph.input, inputs, strict=True)}
    if graph.node[0].attribute and (not feeds or chance.random() < 0.4):
        _spoil_attribute(graph.node[0], chance)
    elif feeds:
        spoiled = chance.choice(list(feeds))
        feeds[spoiled] = _spoil_array(feeds[spoiled], chance)
    del graph.input[:]
    for info in graph.output:
        info.ClearField("type")
    for input_name, array in list(feeds.items()):
        if chance.random() < 0.25 and len(feeds) > 1:
            graph.initializer.append(numpy_helper.from_array(feeds.pop(input_name), input_name))
        else:
            code, shape = onnx.helper.np_dtype_to_tensor_dtype(array.dtype), chance.choice([None, array.shape])
            graph.input.append(onnx.helper.make_tensor_value_info(input_name, code, shape))
    return name, model, feeds


def failures(path, seeds, outcomes):
    with contextlib.closing(Worker(path, capped=True)) as worker:
        for seed in seeds:
            name, model, feeds = spoil(seed)
            try:
                worker.run(model.SerializeToString(), [feeds], True)
                outcomes["results"] += 1
            except Refusal:
                outcomes["refusals"] += 1
            except Failure as failure:
                outcomes["failures"] += 1
                given = feeds | {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
                contents = {key: array.tolist() if 0 < array.size <= 8 else array.shape for key, array in given.items()}
                yield f"seed {seed}, {name}: {onnx.printer.to_text(model.graph.node[0]).strip()}\n{contents}\n{failure}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help=f"cpu, opencl, opencl-gpu, a card such as card-cuda0, or {', '.join(PATHS)}")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    arguments, outcomes = parser.parse_args(), Counter()
    for failure in failures(arguments.path, range(arguments.first, arguments.first + arguments.count), outcomes):
        print(f"\nFAILED {failure}", flush=True)
    print(f"{arguments.path}: {dict(outcomes)}")
    return bool(outcomes["failures"])


if __name__ == "__main__":
    sys.exit(main())
