"""The models that tests and benchmarks run, with feeds for them.

`published` downloads real weights. `Model.export` needs no network: it builds the architecture with seeded weights.
Exports are kept in the user's cache folder, and torch is imported only when one is missing.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import platformdirs

EXPORTERS = ("dynamo", "torchscript")

Feed = dict[str, np.ndarray]


def _encoder(width: int, layers: int, heads: int, **rest: int) -> dict:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    return {**sizes, "intermediate_size": 4 * width, **rest}


def _whisper(width: int, layers: int, heads: int, positions: int) -> dict:
    sizes = {"d_model": width, "encoder_layers": layers, "encoder_attention_heads": heads}
    return {**sizes, "encoder_ffn_dim": 4 * width, "max_source_positions": positions, "num_mel_bins": 80}


# For each name: its family, its configuration at full size, and a tiny one with the same structure.
_CONFIGURATIONS = {
    "minilm": ("bert", _encoder(384, 6, 12, vocab_size=30522), _encoder(48, 2, 4, vocab_size=101)),
    "bert": ("bert", _encoder(768, 12, 12, vocab_size=30522), _encoder(64, 2, 2, vocab_size=101)),
    "resnet50": (
        "resnet",
        {"num_labels": 1000, "image_size": 224},
        {"num_labels": 10, "image_size": 40, "embedding_size": 8, "hidden_sizes": [32, 64, 96], "depths": [1, 2, 1]},
    ),
    "vit": (
        "vit",
        _encoder(768, 12, 12, num_labels=1000, image_size=224, patch_size=16),
        _encoder(32, 2, 2, num_labels=10, image_size=32, patch_size=8),
    ),
    "gpt2": (
        "gpt2",
        {"n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257},
        {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 101, "bos_token_id": 0, "eos_token_id": 0},
    ),
    "whisper": ("whisper", _whisper(384, 4, 6, 1500), _whisper(32, 2, 2, 20)),
}
NAMES = tuple(_CONFIGURATIONS)


@dataclass(frozen=True)
class Model:
    name: str
    tiny: bool = False

    @property
    def _family(self) -> str:
        return _CONFIGURATIONS[self.name][0]

    @property
    def _config(self) -> dict:
        return _CONFIGURATIONS[self.name][2 if self.tiny else 1]

    def feed(self, batch: int = 1, length: int = 128) -> Feed:
        """Seeded inputs. `length` counts a text's tokens, or those in a decoder's cache; other models ignore it."""
        random, config = np.random.default_rng([batch, length]), self._config

        def normal(*shape: int) -> np.ndarray:
            return random.standard_normal((batch, *shape), np.float32)

        def integers(limit: int, count: int) -> np.ndarray:
            return random.integers(limit, size=(batch, count), dtype=np.int64)

        # Every row but the first is padded, so that a mask which is ignored shows.
        padding = integers(length // 2 + 1, 1) * (np.arange(batch)[:, None] > 0)
        match self._family:
            case "bert":
                return {
                    "input_ids": integers(config["vocab_size"], length),
                    "attention_mask": (np.arange(length) < length - padding).astype(np.int64),
                    "token_type_ids": integers(2, length),
                }
            case "gpt2":
                heads = config["n_head"]
                return {
                    "input_ids": integers(config["vocab_size"], 1),
                    "attention_mask": (np.arange(length + 1) >= padding).astype(np.int64),
                    **{f"past.{part}": normal(heads, length, config["n_embd"] // heads) for part in self._cached()},
                }
            case "whisper":
                return {"input_features": normal(config["num_mel_bins"], 2 * config["max_source_positions"])}
            case _:
                return {"pixel_values": normal(3, config["image_size"], config["image_size"])}

    def module(self):
        """The torch module that `export` exports. It takes the feed's tensors as one list."""
        from benchmarks import architectures

        return architectures.build(self._family, self._config)

    def export(self, exporter: str = "dynamo") -> Path:
        """An ONNX file whose batch size and length are dynamic."""
        return self._export(f"{self.name}-{'tiny' if self.tiny else 'full'}", exporter, self.module)

    def _cached(self) -> list[str]:
        return [f"{layer}.{kind}" for layer in range(self._config.get("n_layer", 0)) for kind in ("key", "value")]

    def _export(self, label: str, exporter: str, module: Callable) -> Path:
        if exporter not in EXPORTERS:
            raise ValueError(f"unknown exporter {exporter!r}; choose one of {EXPORTERS}")
        feed = self.feed(batch=3, length=7)  # The exporters take a size of 1 to be fixed.
        axes = {name: {0: "batch"} for name in feed}
        if self._family == "bert":
            axes = {name: {0: "batch", 1: "length"} for name in feed}
        if self._family == "gpt2":
            axes |= {f"past.{part}": {0: "batch", 2: "past"} for part in self._cached()}
            axes["attention_mask"] = {0: "batch", 1: "total"}
        outputs = ["last_hidden_state" if self._family in ("bert", "whisper") else "logits"]
        outputs += [f"present.{part}" for part in self._cached()]

        recipe = Path(__file__).with_name("architectures.py").read_text()
        tools = [version(name) for name in ("torch", "transformers", "onnxscript")]
        digest = hashlib.sha256(repr((recipe, tools, self._config, axes, outputs)).encode()).hexdigest()[:12]
        path = platformdirs.user_cache_path("gpuep-models", ensure_exists=True) / f"{label}-{exporter}-{digest}.onnx"
        if not path.exists():
            from benchmarks import architectures

            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                architectures.export(module(), feed, axes, outputs, exporter, Path(folder, path.name))
                os.replace(Path(folder, path.name), path)
        return path


def published(name: str) -> Path:
    """The trained "minilm" or "resnet50". `Model(name).feed` fits it."""
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    if name != "resnet50":
        raise ValueError(f"no published model is called {name!r}; choose minilm or resnet50")

    def module():
        from benchmarks import architectures

        return architectures.pretrained_classifier("microsoft/resnet-50")

    return Model(name)._export("resnet50-published", "dynamo", module)
