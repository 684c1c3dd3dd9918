"""Translations between the type names of a model's inputs and outputs, and those of numpy, torch and ONNX."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import onnx

from gpuep.runtime.metadata import NodeArg
from gpuep.runtime.session import InferenceSession

_CODES = {f"tensor({name.lower()})": code for name, code in onnx.TensorProto.DataType.items() if code}


def _type_of(arguments: Sequence[NodeArg], name: str, kind: str) -> str:
    for argument in arguments:
        if argument.name == name:
            return argument.type
    raise ValueError(f"the model has no {kind} named {name!r}")


def _by_name(session: InferenceSession, translate: Callable[[str], Any]) -> dict[str, Any]:
    return {each.name: translate(each.type) for each in (*session.get_inputs(), *session.get_outputs())}


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_inputs(), name, "input")

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_outputs(), name, "output")

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        if ort_type not in _CODES:
            raise ValueError(f"{ort_type!r} is not a tensor type")
        return int(_CODES[ort_type])

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return onnx.helper.tensor_dtype_to_np_dtype(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        torch, name = import_module("torch"), np.dtype(numpy_type).name
        if not isinstance(getattr(torch, name, None), torch.dtype):
            raise ValueError(f"torch has no type {name}")
        return getattr(torch, name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        name = str(torch_type).removeprefix("torch.")
        if name not in np.sctypeDict:
            raise ValueError(f"numpy has no type {name}")
        return np.sctypeDict[name]

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _by_name(ort_session, TypeHelper.ort_type_to_onnx_type)

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _by_name(ort_session, TypeHelper.ort_type_to_numpy_type)

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _by_name(ort_session, TypeHelper.ort_type_to_torch_type)
