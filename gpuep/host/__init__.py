"""Kernels for what is not tensor arithmetic: text, trees, maps, images. They run on the host, in the numpy provider."""

import importlib
from functools import cache, partial

from gpuep.errors import InvalidGraph
from gpuep.providers.factory import CPU
from gpuep.providers.kernels import Kernel, KernelDefBuilder, KernelRegistry, NodeInfo

_ML, _STRING = "ai.onnx.ml", "tensor(string)"
_NUMBERS = [
    f"tensor({name})"
    for name in (
        "bool",
        "float",
        "double",
        "float16",
        "bfloat16",
        *(f"{u}int{8 << n}" for u in ("", "u") for n in range(4)),
    )
]
# Domain, operator, first opset, and the `module.function` that takes a node's attributes and returns its kernel.
_KERNELS = [
    ("", "ImageDecoder", 20, "images.image_decoder"),
    ("", "NonMaxSuppression", 10, "suppression.non_max_suppression"),
    ("", "RegexFullMatch", 20, "patterns.regex_full_match"),
    ("", "StringConcat", 20, "strings.string_concat"),
    ("", "StringNormalizer", 10, "strings.string_normalizer"),
    ("", "StringSplit", 20, "strings.string_split"),
    ("", "TfIdfVectorizer", 9, "ngrams.TfIdfVectorizer"),
    ("", "Unique", 11, "unique.unique"),
    ("com.microsoft", "Tokenizer", 1, "patterns.tokenizer"),
    (_ML, "CastMap", 1, "maps.cast_map"),
    (_ML, "CategoryMapper", 1, "encoders.category_mapper"),
    (_ML, "DictVectorizer", 1, "maps.dict_vectorizer"),
    (_ML, "LabelEncoder", 1, "encoders.class_encoder"),
    (_ML, "LabelEncoder", 2, "encoders.label_encoder"),
    (_ML, "OneHotEncoder", 1, "encoders.one_hot_encoder"),
    (_ML, "SVMClassifier", 1, "svm.SvmClassifier"),
    (_ML, "SVMRegressor", 1, "svm.svm_regressor"),
    (_ML, "TreeEnsemble", 5, "trees.tree_ensemble"),
    (_ML, "TreeEnsembleClassifier", 1, "trees.tree_classifier"),
    (_ML, "TreeEnsembleRegressor", 1, "trees.tree_regressor"),
    (_ML, "ZipMap", 1, "maps.zip_map"),
]


@cache
def kernel_registry() -> KernelRegistry:
    registry = KernelRegistry()

    def add(domain: str, op_type: str, since: int, target: str, **types: str | list[str]) -> None:
        builder = KernelDefBuilder().set_domain(domain).set_operator_type(op_type).set_since_version(since)
        for variable, allowed in types.items():
            builder.add_type_constraint(variable, allowed)
        registry.add_kernel(builder.set_execution_provider(CPU).build(), partial(_create, target))

    for row in _KERNELS:
        add(*row)
    for op_type, target in (("Cast", "strings.cast"), ("CastLike", "strings.cast_like")):
        add("", op_type, 9, target, T1=_STRING)
        add("", op_type, 9, target, T1=_NUMBERS, T2=_STRING)
    return registry


def _create(target: str, node: NodeInfo) -> Kernel:
    module, name = target.split(".")  # Imported late: most models need none of them.
    create = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    try:
        kernel: Kernel = create(**node.attributes)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise InvalidGraph(f"node {node.name!r} ({node.op_type}) has wrong attributes: {error}") from error
    return kernel
