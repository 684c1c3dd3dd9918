"""Opens model files as people really have them, and says what a file is when it is not a model."""

import io
import os
import re
import stat
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import BinaryIO

import onnx

from gpuep import errors
from gpuep.ir.dtypes import Array
from gpuep.model import wire

_HEAD_BYTES = 512
_EXPORT = "Export the model to ONNX first"
# What a failed download leaves in a file's place.
_STAND_INS = {
    rb"\Z": "is empty. Download or export it again.",
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": (
        "is a web page (HTML or XML). Download it again by its raw link: on Hugging Face, /resolve/ and not /blob/."
    ),
}
_OTHER_FORMATS = {
    rb"....ORTM": "is in ONNX Runtime's .ort format. Use the .onnx file that it was made from.",
    rb"PK\x03\x04.*(\.pkl|/data/|/\.data/)": f"is a PyTorch file. {_EXPORT}, with torch.onnx.export.",
    rb"\x80[\x02-\x05]": f"is a Python pickle, such as PyTorch or scikit-learn saves. {_EXPORT}.",
    rb"PK\x03\x04|\x1f\x8b|.{257}ustar": "is an archive, not an ONNX model. If it holds one, unpack it first.",
    rb'.{4}\0{4}\{"': f"is a safetensors file, which holds weights and no graph. {_EXPORT}.",
    rb"GGUF": "is a GGUF file. Use an ONNX export of the model.",
    rb"....TFL3": "is a TensorFlow Lite model. Convert it to ONNX first, with tf2onnx.",
    rb"\x89HDF": "is an HDF5 file, such as Keras saves. Convert it to ONNX first, with tf2onnx.",
    rb"[\t\n\r -~]+\Z": "is text, perhaps a server's error message. Look at it, and get the binary .onnx file.",
}


def _recognise(head: bytes, formats: dict[bytes, str]) -> str | None:
    return next((verdict for pattern, verdict in formats.items() if re.match(pattern, head, re.DOTALL)), None)


def read_file(path: Path) -> tuple[onnx.ModelProto, list[Array]]:
    if os.path.isdir(path):
        inside = sorted(str(each) for pattern in ("*.onnx", "*/*.onnx") for each in path.glob(pattern))
        advice = f"such as {inside[0]}" if inside else "but it holds none"
        raise errors.NoSuchFile(f"{path} is a folder. Give the path of an .onnx file, {advice}.")
    with open_file(path, "model file", "Check the path.") as file:
        return _parse(file, str(path))


def read_buffer(buffer: bytes | bytearray | memoryview) -> tuple[onnx.ModelProto, list[Array]]:
    return _parse(io.BytesIO(buffer), "The model's buffer")


def _parse(file: BinaryIO, name: str) -> tuple[onnx.ModelProto, list[Array]]:
    head = file.read(_HEAD_BYTES)
    is_like_model = head.startswith(b"\x08")  # A model starts with its IR version.
    try:
        model, payloads = wire.parse(file)
        if model.HasField("graph"):
            return model, payloads
        verdict = "holds no graph: it is truncated, or is not an ONNX model. Download or export it again."
    except wire.Damaged as error:
        if isinstance(error, wire.Truncated) and is_like_model:
            verdict = f"is truncated: {error}. Download or copy it again."
        else:
            verdict = f"is damaged or is not an ONNX model: {error}. Download or export it again."
    raise errors.InvalidProtobuf(f"{name} {_recognise(head, _STAND_INS | _OTHER_FORMATS) or verdict}")


def open_file(path: Path, role: str, advice: str) -> BinaryIO:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
            raise errors.NoSuchFile(f"The {role} {path} is not a regular file. {advice}")
        return path.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        link = f" It is a link to {os.readlink(path)}, which is gone." if path.is_symlink() else ""
        raise errors.NoSuchFile(f"There is no {role} at {path}.{link} {advice}") from None
    except (OSError, ValueError) as error:
        raise errors.NoSuchFile(f"Cannot open the {role}: {error}") from None


def open_side_file(model: Path | None, location: str, role: str) -> BinaryIO:
    """A file that a model names. Nothing outside the model's folder is opened."""
    if model is None:
        raise errors.InvalidArgument(
            f"The model names the {role} {location!r}, but was not loaded from a file. Pass the model's path instead."
        )
    relative = PurePosixPath(location.replace("\\", "/"))
    path = model.parent / relative
    escapes = "\0" in location or relative.is_absolute() or PureWindowsPath(location).drive or ".." in relative.parts
    # Download caches link a model and its side files into one store, so a link may lead to where the model really is.
    folders = [Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent]
    if escapes or not any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in folders):
        raise errors.InvalidGraph(
            f"The {role} {location!r} is outside the model's folder, {model.parent}. "
            "A model may only name files in that folder or below it."
        )
    if not os.path.lexists(path) and os.path.lexists(folders[1] / relative):
        return open_side_file(Path(os.path.realpath(model)), location, role)
    return open_file(path, role, "Download or copy it along with the model, under that name.")


def explain_shortfall(file: BinaryIO, needed: int) -> str:
    """Why a side file has fewer bytes than it should."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    verdict = _recognise(file.read(_HEAD_BYTES), _STAND_INS)
    return f"{file.name} {verdict or f'is truncated: it has {size:,} bytes of at least {needed:,}. Download it again.'}"
