"""Models named as hf://owner/repo/file.onnx."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from gpuep.errors import Fail, InvalidArgument, NoSuchFile

PREFIX = "hf://"


def download(address: str) -> Path:
    parts = address.removeprefix(PREFIX).split("/")
    if len(parts) < 3 or any(part in ("", ".", "..") for part in parts):
        raise InvalidArgument(f"{address} must have the form {PREFIX}owner/repo/file.onnx.")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise Fail(f"{PREFIX} paths need huggingface_hub. Run: pip install 'gpuep[hub]'") from None
    repository, file = "/".join(parts[:2]), PurePosixPath(*parts[2:])

    def fetch(name: PurePosixPath) -> Path:
        try:
            return Path(hf_hub_download(repository, str(name)))
        except Exception as error:
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise NoSuchFile(f"Cannot download {name} from {repository}: {cause}") from error

    path = fetch(file)
    for name in sorted(set(_external_data(path))):
        fetch(file.parent / name)
    return path


def _external_data(path: Path) -> Iterator[PurePosixPath]:
    import onnx

    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except Exception:
        return  # Loading it says what is wrong with it.
    for tensor in model.graph.initializer:
        for name in (PurePosixPath(entry.value) for entry in tensor.external_data if entry.key == "location"):
            if name.is_absolute() or ".." in name.parts or "\\" in str(name):
                raise InvalidArgument(f"The model keeps data at {str(name)!r}, which is outside its own folder.")
            yield name
