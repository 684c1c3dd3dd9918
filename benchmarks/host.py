"""The host kernels against onnxruntime on large inputs, one thread each.

    python -m benchmarks.host [CASE...]

It exits with 1 if a case takes more than five times onnxruntime's processor time.
"""

import argparse
import sys
import time
import warnings

import numpy as np
import onnxruntime
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, svm
from sklearn.feature_extraction.text import CountVectorizer

import gpuep
from tests.host.nodes import ML, single

TARGET = 5
generator = np.random.default_rng(0)
X = generator.standard_normal((10_000, 20), np.float32)
REAL = X[:, 0] * X[:, 1] + X[:, 2] + generator.standard_normal(len(X))
CLASSES = np.digitize(REAL, [-1, 0, 1])
VOCABULARY = np.array([f"Word{number}" for number in range(2000)], object)
WORDS = VOCABULARY[generator.integers(0, 2000, 100_000)]
TEXTS = np.array([" ".join(row) for row in WORDS.reshape(-1, 50)], object)
NUMBERS = generator.integers(0, 2000, 500_000)


def fitted(estimator, y, x=X):
    options = {"zipmap": False} if hasattr(estimator, "predict_proba") else None
    return to_onnx(estimator.fit(x[:2000], y[:2000]), x[:1], options=options).SerializeToString(), {"X": x}


def detections(classes, floor):
    boxes = np.c_[generator.random((8400, 2)) * 640, generator.random((8400, 2)) * 100 + 20]
    scores = generator.random((1, classes, 8400), np.float32)
    limits = [np.int64([100]), np.float32([0.45]), np.float32([floor])]
    return single("NonMaxSuppression", [np.float32([boxes]), scores, *limits], center_point_box=1)


def tokens(**attributes):
    return single("Tokenizer", [TEXTS], domain="com.microsoft", mark=0, mincharnum=1, pad_value="#", **attributes)


CASES = {
    "random-forest": lambda: fitted(ensemble.RandomForestClassifier(50, random_state=0), CLASSES),
    "boosted-classes": lambda: fitted(ensemble.GradientBoostingClassifier(n_estimators=40, max_features=3), CLASSES),
    "boosted-depth-6": lambda: fitted(ensemble.GradientBoostingRegressor(max_depth=6, max_features=3), REAL),
    "svc": lambda: fitted(svm.SVC(probability=True), CLASSES),
    "svr": lambda: fitted(svm.SVR(kernel="poly"), REAL),
    "logistic": lambda: fitted(linear_model.LogisticRegression(), CLASSES),
    "bag-of-words": lambda: fitted(
        CountVectorizer(ngram_range=(1, 2), max_features=5000, lowercase=False), REAL, TEXTS
    ),
    "zip-map": lambda: single("ZipMap", [X], domain=ML, classlabels_int64s=range(20)),
    "encode-strings": lambda: single(
        "LabelEncoder", [WORDS], domain=ML, keys_strings=VOCABULARY, values_int64s=range(2000)
    ),
    "encode-floats": lambda: single(
        "LabelEncoder", [np.float32(NUMBERS)], domain=ML, keys_floats=np.arange(2000.0), values_int64s=range(2000)
    ),
    "one-hot": lambda: single("OneHotEncoder", [NUMBERS % 12], domain=ML, cats_int64s=range(10)),
    "unique": lambda: single("Unique", [NUMBERS], 4),
    "unique-rows": lambda: single("Unique", [NUMBERS.reshape(-1, 4) % 9], 4, axis=0),
    "unique-strings": lambda: single("Unique", [WORDS], 4),
    "suppress-dense": lambda: detections(4, 0),
    "suppress-80-classes": lambda: detections(80, 0.99),
    "suppress-80-sparse": lambda: detections(80, 0.9995),
    "concat": lambda: single("StringConcat", [WORDS, WORDS]),
    "split": lambda: single("StringSplit", [TEXTS], 2),
    "normalize": lambda: single("StringNormalizer", [WORDS], case_change_action="LOWER", stopwords=["a"], locale="C"),
    "full-match": lambda: single("RegexFullMatch", [WORDS], pattern=r"\w+1\d?"),
    "tokens": lambda: tokens(tokenexp="[a-zA-Z0-9_]+"),
    "tokens-boundaries": lambda: tokens(tokenexp=r"\b\w\w+\b"),
    "tokens-alternatives": lambda: tokens(tokenexp=r"\pL+|\d+"),
    "separators": lambda: tokens(separators=[" ", r"\."]),
    "to-string": lambda: single("Cast", [X], to=8),
    "from-string": lambda: single("Cast", [X.astype(str).astype(object)], to=1),
}


def milliseconds(session, feed):
    times = []
    for _ in range(5):
        start = time.process_time()
        session.run(None, feed)
        times.append(time.process_time() - start)
    return min(times) * 1e3


def measure(case: str) -> bool:
    model, feed = CASES[case]()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    ours = milliseconds(gpuep.InferenceSession(model, providers=["CPUExecutionProvider"]), feed)
    theirs = milliseconds(onnxruntime.InferenceSession(model, options), feed)
    print(f"| {case} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.1f} |", flush=True)
    return ours <= TARGET * theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}")
    warnings.simplefilter("ignore", FutureWarning)
    print("| Case | gpuep, ms | onnxruntime, ms | Ratio |\n" + "|---" * 4 + "|")
    sys.exit(not all([measure(case) for case in cases]))  # noqa: C419 - every case must run


if __name__ == "__main__":
    main()
