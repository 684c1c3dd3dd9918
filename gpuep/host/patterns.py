"""Operators with regular expressions. RE2 is ONNX's dialect, and takes linear time whatever a model asks for."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import re2

from gpuep.errors import InvalidArgument
from gpuep.host.strings import padded
from gpuep.ir.dtypes import Array
from gpuep.providers.kernels import Kernel

# One character or class of them, perhaps repeated. Python's engine treats it as RE2 does, and is far quicker to call.
_PLAIN = re.compile(r"""(\[\^?([\w !"#%'(),./:;<=>?@{}$*+]|\w-\w|\\[wd])+\]|[\w !"#%',/:;<=>@-]|\\[wd.?*+()])\+?""")
_WORD = re.compile(r"(\\b)?(\\w)+\+(\\b)?")  # The same holds for these, such as scikit-learn's \b\w\w+\b.
_START, _END = "\x02", "\x03"


def _compile(pattern: str, *, longest: bool) -> Any:
    options = re2.Options()
    options.longest_match, options.log_errors = longest, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise ValueError(f"{pattern!r} is no regular expression of RE2: {reason}") from None


def regex_full_match(pattern: str) -> Kernel:
    _compile(pattern, longest=False)
    matcher = re2.Set.FullMatchSet()  # It builds no match object, which costs more than matching does.
    matcher.Add(pattern)
    matcher.Compile()
    return lambda x: np.fromiter(map(bool, map(matcher.Match, x.ravel().tolist())), bool, x.size).reshape(x.shape)


def _finder(pattern: str) -> Callable[[str], list[str]]:
    compiled = _compile(pattern, longest=True)
    if _PLAIN.fullmatch(pattern) or _WORD.fullmatch(pattern):
        return re.compile(pattern, re.ASCII).findall
    return lambda text: [match.group().decode() for match in compiled.finditer(text.encode())]  # Bytes are quicker.


def _splitter(pattern: str) -> Callable[[str], Iterator[str] | list[str]]:
    compiled = _compile(pattern, longest=True)
    if _PLAIN.fullmatch(pattern):
        return re.compile(pattern, re.ASCII).split

    def split(text: str) -> Iterator[str]:
        start = 0
        for match in compiled.finditer(text):
            yield text[start : match.start()]
            start = match.end()
        yield text[start:]

    return split


def tokenizer(mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = "") -> Kernel:
    if mincharnum < 1 or not (separators or tokenexp):
        raise ValueError("it needs a positive mincharnum, and separators or tokenexp")
    by_character = tuple(separators) == ("",) if separators else tokenexp == "."
    find = list if by_character else (lambda text: [text]) if separators else _finder(tokenexp)
    splitters = [] if by_character else [_splitter(pattern) for pattern in separators]

    def tokens(text: str) -> list[str]:
        parts = find(text)
        for split in splitters:
            parts = [piece for part in parts for piece in split(part) if piece]
        return [part for part in parts if len(part) >= mincharnum] if mincharnum > 1 or "" in parts else parts

    def run(x: Array) -> Array:
        if x.ndim not in (1, 2):
            raise InvalidArgument(f"it takes one or two axes, not shape {list(x.shape)}")
        rows = list(map(tokens, x.ravel().tolist()))
        if mark and any(rows):
            rows = [[_START, *row, _END] for row in rows]
        return padded(rows, x.shape, pad_value)[0]

    return run
