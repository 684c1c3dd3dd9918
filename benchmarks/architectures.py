"""The torch side of `benchmarks.models`: modules with seeded weights, and their export."""

import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.whisper.modeling_whisper import WhisperEncoder


class Plain(torch.nn.Module):
    """A transformers model that takes a list of tensors and returns a tuple of them, as an ONNX model does."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return (self.model(*inputs)[0],)


class DecodingStep(Plain):
    """One token in, with the keys and values of those before it; logits and the longer keys and values out."""

    def forward(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        input_ids, attention_mask, *past = inputs
        cache = transformers.DynamicCache(config=self.model.config)
        for index, layer in enumerate(cache.layers):
            # Filling a layer through `update` would charge torch for one more copy of the cache than a real step.
            layer.keys, layer.values = past[2 * index : 2 * index + 2]
            layer.dtype, layer.device, layer.is_initialized = layer.keys.dtype, layer.keys.device, True
        # The cache goes by position because its keyword differs between releases of transformers.
        logits = self.model(input_ids, cache, attention_mask=attention_mask, use_cache=True)[0]
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def build(family: str, config: dict) -> torch.nn.Module:
    match family:
        case "bert":
            module = Plain(transformers.BertModel(transformers.BertConfig(**config), add_pooling_layer=False))
        case "resnet":
            module = Plain(transformers.ResNetForImageClassification(transformers.ResNetConfig(**config)))
        case "vit":
            module = Plain(transformers.ViTForImageClassification(transformers.ViTConfig(**config)))
        case "gpt2":
            module = DecodingStep(transformers.GPT2LMHeadModel(transformers.GPT2Config(**config)))
        case "whisper":
            module = Plain(WhisperEncoder(transformers.WhisperConfig(**config)))
    _seed(module)
    return module.eval().requires_grad_(False)


def pretrained_classifier(repository: str) -> torch.nn.Module:
    return Plain(transformers.AutoModelForImageClassification.from_pretrained(repository)).eval()


@torch.no_grad()
def _seed(module: torch.nn.Module) -> None:
    """Keep activations near 1, and leave no zero bias, unit scale or flat attention that would hide a wrong kernel."""
    generator = torch.Generator().manual_seed(0)
    for layer in module.modules():
        for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            if not tensor.is_floating_point():
                continue
            if name == "running_var" or (name == "weight" and tensor.ndim == 1):
                tensor.uniform_(0.7, 1.3, generator=generator)
            elif tensor.ndim == 1:
                tensor.normal_(0, 0.1, generator=generator)
            else:
                transposed = isinstance(layer, transformers.pytorch_utils.Conv1D)
                fan_in = len(tensor) if transposed else tensor[0].numel()
                tensor.normal_(0, fan_in**-0.5, generator=generator)


def export(
    module: torch.nn.Module, feed: dict, axes: dict[str, dict[int, str]], outputs: list[str], exporter: str, path: Path
) -> None:
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": ([axes[name] for name in feed],), "external_data": False}
    else:
        # At the opset of most published exports, which spell out GELU.
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
    inputs = [torch.from_numpy(array) for array in feed.values()]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module, (inputs,), str(path), input_names=list(feed), output_names=outputs, verbose=False, **options
        )
