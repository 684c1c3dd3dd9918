"""ImageDecoder."""

import io

import numpy as np

from gpuep import errors
from gpuep.host.lookup import choose
from gpuep.ir.dtypes import Array
from gpuep.providers.kernels import Kernel

_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")  # ONNX's list. Pillow knows riskier ones too.


def image_decoder(pixel_format: str = "RGB") -> Kernel:
    choose("pixel_format", pixel_format, ("RGB", "BGR", "Grayscale"))
    try:
        from PIL import Image
    except ImportError:
        raise errors.NotImplemented("decoding images needs Pillow. Run: pip install pillow") from None
    mode, channels = ("L", 1) if pixel_format == "Grayscale" else ("RGB", 3)

    def run(encoded: Array) -> Array:
        try:
            with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
                pixels = np.array(image.convert(mode)).reshape(image.height, image.width, channels)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            return np.zeros((0, 0, channels), np.uint8)  # As the operator's definition asks.
        return np.ascontiguousarray(pixels[..., ::-1]) if pixel_format == "BGR" else pixels

    return run
