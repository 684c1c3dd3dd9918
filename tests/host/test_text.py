"""Strings, Unique, NonMaxSuppression and images."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto

import gpuep
from tests.host.nodes import check, run, single, strings

TEXTS = strings([["a cat, a hat.", "", "naïve café 42"], ["x", " two  spaces ", "under_score-ab"]])


@pytest.mark.parametrize("attributes", [{}, {"maxsplit": 1}, {"delimiter": "a"}, {"delimiter": " ", "maxsplit": 2}])
def test_split(attributes):
    check(*single("StringSplit", [TEXTS], 2, **attributes))


def test_concat_broadcasts():
    check(*single("StringConcat", [TEXTS, TEXTS[:, :1]]))
    check(*single("StringConcat", [strings("a"), strings("b")]))


def test_the_normalizer_changes_case_a_character_at_a_time():
    words = strings([["Straße", "THE", "Été"]])
    (upper,) = run(*single("StringNormalizer", [words], case_change_action="UPPER", stopwords=["the"]))
    assert upper.tolist() == [["STRAßE", "ÉTÉ"]]


@pytest.mark.parametrize("pattern", [r"\w+", r"[\pL ]+\d*", "", r"(?i)X|.*\."])
def test_full_match(pattern):
    check(*single("RegexFullMatch", [TEXTS], pattern=pattern))


def test_a_pattern_cannot_hang_a_run_and_a_wrong_one_is_named():
    assert not run(*single("RegexFullMatch", [strings(["a" * 100 + "!"])], pattern="(a+)+"))[0].any()
    with pytest.raises(gpuep.InvalidGraph, match=r"'it'.*no regular expression"):
        run(*single("RegexFullMatch", [TEXTS], pattern="(a"))


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"[^\w,]+", "mark": 1},
        {"tokenexp": r"\b\w\w+\b"},
        {"tokenexp": "a|a c|(ï)v", "mincharnum": 2},
        {"tokenexp": "z*"},
        {"tokenexp": "."},
        {"tokenexp": "Q", "mark": 1},
        {"separators": [""], "mark": 1},
        {"separators": [" ", r"\.", "[,-]"], "mincharnum": 2},
        {"separators": [r"\s+|(é)"]},
    ],
    ids=str,
)
def test_tokenizer(attributes):
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes
    check(*single("Tokenizer", [TEXTS], domain="com.microsoft", **attributes))


@pytest.mark.parametrize(("mode", "shortest", "skips"), [("TF", 1, 0), ("IDF", 2, 1), ("TFIDF", 1, 3)])
@pytest.mark.parametrize("kind", ["pool_int64s", "pool_strings"])
def test_ngrams(mode, shortest, skips, kind):
    generator = np.random.default_rng(0)
    grams = [list(itertools.product(range(4), repeat=length))[::2] for length in (1, 2, 3)]
    pool, x = np.concatenate([np.ravel(each) for each in grams]), generator.integers(0, 5, (7, 11))
    if kind == "pool_strings":
        pool, x = pool.astype(str), x.astype(str).astype(object)
    attributes = {kind: pool.tolist(), "ngram_counts": [0, 2, 18], "ngram_indexes": generator.permutation(42).tolist()}
    attributes |= {"mode": mode, "min_gram_length": shortest, "max_gram_length": 3, "max_skip_count": skips}
    for each in (x, x[0], x[:, :1]):
        check(*single("TfIdfVectorizer", [each], weights=generator.random(42).tolist(), **attributes))


@pytest.mark.parametrize(
    ("x", "to"),
    [
        (np.float32([1 / 3, 1e20, 100, np.nan, -np.inf]), TensorProto.STRING),
        (np.int64([-(2**63), 7]), TensorProto.STRING),
        (np.array(True), TensorProto.STRING),
        (strings(["1e-5", "+INF", "nan", "-3"]), TensorProto.FLOAT),
        (strings(["100.5", "-3", "9007199254740993"]), TensorProto.INT64),
        (strings(["0", "2"]), TensorProto.BOOL),
        (TEXTS, TensorProto.STRING),
    ],
)
def test_casts(x, to, provider):
    check(*single("Cast", [x], to=to), provider)


def test_a_string_that_is_no_number():
    with pytest.raises(gpuep.InvalidArgument, match=r"'it'.*as float32.*'seven'"):
        run(*single("CastLike", [strings(["seven"]), np.float32([0])]))


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.int8, str])
@pytest.mark.parametrize(("axis", "ordered"), [(None, 1), (None, 0), (0, 0), (-1, 1)])
def test_unique(dtype, axis, ordered):
    x = np.random.default_rng(0).integers(-1, 2, (40, 2, 3)).astype(dtype)
    check(*single("Unique", [x.astype(object) if dtype is str else x], 4, axis=axis, sorted=ordered))


@pytest.mark.parametrize("centered", [0, 1])
@pytest.mark.parametrize(
    ("most", "overlap", "floor"), [(1000, 0.3, -1), (20, 0.1, 0.5), (0, 0.5, 0), (5, 0, 9), (6, 0.1, 1.4)]
)
def test_suppression(centered, most, overlap, floor):
    generator = np.random.default_rng(0)
    boxes, scores = generator.random((2, 400, 4), np.float32), generator.standard_normal((2, 3, 400), np.float32)
    limits = [np.int64([most]), np.float32([overlap]), np.float32([floor])]
    check(*single("NonMaxSuppression", [boxes, scores.round(1), *limits], center_point_box=centered))


def test_a_damaged_image_decodes_to_nothing():
    assert run(*single("ImageDecoder", [np.frombuffer(b"\x89PNG\r\n\x1a\n....", np.uint8)]))[0].shape == (0, 0, 3)
