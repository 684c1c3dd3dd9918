"""ai.onnx.ml, by single nodes and by scikit-learn pipelines, against onnxruntime."""

import numpy as np
import pytest
from onnx import numpy_helper
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, preprocessing, svm
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import gpuep
from tests.host.nodes import ML, check, run, single, strings

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

X = np.random.default_rng(0).standard_normal((1100, 4), np.float32)  # More rows than one block of the trees.
THREE = (X[:, 0] + X[:, 1] * X[:, 2] > 0) * 10 + (X[:, 3] > 0.5) * (X[:, 0] > 1) * 3
TWO, NAMES, REAL = THREE > 0, THREE.astype(str), X[:, 0] * X[:, 1]
GAPS = np.where(X > 1.5, np.float32("nan"), X)
SMALL = {"n_estimators": 20, "random_state": 0}


def check_fitted(estimator, x, y, provider=("CPUExecutionProvider", {}), tolerance=1e-4):
    model = to_onnx(estimator.fit(x[:200], y[:200]), x[:1], target_opset={"": 21, ML: 3}).SerializeToString()
    for rows in (x, x[:1]):
        check(model, {"X": rows}, provider, tolerance)


@pytest.mark.parametrize(
    ("estimator", "x", "y"),
    [
        (ensemble.RandomForestClassifier(**SMALL), GAPS, NAMES),
        (ensemble.RandomForestClassifier(**SMALL), X, TWO * 1),
        (ensemble.ExtraTreesRegressor(**SMALL), X, X[:, :2]),
        (ensemble.GradientBoostingClassifier(**SMALL), X, THREE),
        (ensemble.GradientBoostingClassifier(**SMALL), X, TWO * 1),
        (ensemble.GradientBoostingRegressor(**SMALL), (X * 9).astype(np.int64), REAL),
        (ensemble.IsolationForest(n_estimators=2, random_state=0), X, REAL),
        (svm.SVC(probability=True, random_state=0), X, NAMES),
        (svm.SVC(kernel="poly"), X, TWO * 1),
        (svm.SVC(kernel="linear"), X, THREE),
        (svm.SVR(kernel="sigmoid", gamma=0.01), X, REAL),
        (svm.OneClassSVM(), X[:, :3] + 1e-3, REAL),
    ],
    ids=lambda each: "" if isinstance(each, np.ndarray) else type(each).__name__,
)
def test_estimators(estimator, x, y):
    check_fitted(estimator, x, y)


def test_a_pipeline_for_tables(provider):
    x = np.c_[GAPS[:, :3], X[:, 3].round()]
    numbers = make_pipeline(SimpleImputer(), preprocessing.StandardScaler(), preprocessing.Normalizer())
    categories = preprocessing.OneHotEncoder(handle_unknown="ignore")
    columns = ColumnTransformer([("numbers", numbers, [0, 1, 2]), ("categories", categories, [3])])
    check_fitted(make_pipeline(columns, linear_model.LogisticRegression()), x, NAMES, provider)


def test_a_pipeline_for_text(provider):
    words = np.random.default_rng(0).choice(
        ["the", "cat", "dog", "sat", "ran,", "on", "under", "mat.", "rug", "42"], (300, 6)
    )
    texts = strings([" ".join(row) for row in words])
    pipeline = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2), lowercase=False), linear_model.SGDClassifier("log_loss", random_state=0)
    )
    check_fitted(pipeline, texts, (words == "cat").any(axis=1) * 1, provider)


LINEAR = {"coefficients": np.linspace(-0.1, 0.1, 12).tolist(), "intercepts": [0.5, 0.4, 0.6]}
ROWS = np.concatenate([X[:5], np.zeros((1, 4), np.float32)])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Scaler", [ROWS.astype(np.int64)], {"offset": [0.5], "scale": [2.0]}),
        ("Normalizer", [ROWS], {"norm": "MAX"}),
        ("Normalizer", [ROWS[0]], {"norm": "L1"}),
        ("Binarizer", [ROWS], {"threshold": 0.1}),
        ("Imputer", [ROWS.astype(np.int64)], {"imputed_value_int64s": [1, 2, 3, 4]}),
        ("FeatureVectorizer", [ROWS, ROWS[:, :1]], {"inputdimensions": [3, 2]}),
        ("ArrayFeatureExtractor", [ROWS[0], np.int64([[3], [0]])], {}),
        *[
            ("LinearRegressor", [ROWS], LINEAR | {"targets": 3, "post_transform": each})
            for each in ("PROBIT", "SOFTMAX_ZERO")
        ],
        (
            "LinearClassifier",
            [ROWS],
            LINEAR | {"classlabels_ints": [5, 7, 9], "post_transform": "SOFTMAX", "outputs": 2},
        ),
        (
            "LinearClassifier",
            [ROWS],
            {"coefficients": [1.0] * 4, "intercepts": [0.1], "classlabels_ints": [5, 7], "outputs": 2},
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_numeric_operators_run_on_the_device(provider, op_type, inputs, attributes):
    model, feed = single(op_type, inputs, domain=ML, **attributes)
    check(model, feed, provider, 1e-3 if "PROBIT" in attributes.values() else 1e-5)
    assert not gpuep.InferenceSession(model, providers=[provider]).explain(feed).host_nodes


WORDS, NUMBERS = strings([["b", "z"], ["a", "b"]]), np.int64([[7, -(2**63)], [2**40, 3]])


@pytest.mark.parametrize(
    ("op_type", "x", "attributes"),
    [
        ("CategoryMapper", WORDS, {"cats_strings": ["a", "b"], "cats_int64s": [3, 7]}),
        ("CategoryMapper", NUMBERS, {"cats_strings": ["a", "b"], "cats_int64s": [3, 7]}),
        ("LabelEncoder", NUMBERS, {"classes_strings": list("abcd"), "opset": 1}),
        ("LabelEncoder", NUMBERS, {"keys_int64s": [2**40, 3], "values_floats": [0.5, 1.5], "default_float": 9.0}),
        (
            "LabelEncoder",
            np.float32([np.nan, 1, 2]),
            {"keys_floats": [2.0, np.nan], "values_int64s": [4, 5], "opset": 4},
        ),
        ("OneHotEncoder", WORDS, {"cats_strings": ["b", "a"]}),
        ("OneHotEncoder", np.float32([3.2, 7]), {"cats_int64s": [7, 3], "zeros": 0}),
        ("ZipMap", ROWS, {"classlabels_strings": list("abcd")}),
        ("DictVectorizer", {"b": 2.0, "z": 1.0}, {"string_vocabulary": ["a", "b"]}),
        ("DictVectorizer", {4: 0.5}, {"int64_vocabulary": [4, 5]}),
        ("CastMap", {3: 1.5, 1: 2.5}, {"cast_to": "TO_INT64"}),
        ("CastMap", {3: 1.5, 1: 2.5}, {"cast_to": "TO_STRING", "map_form": "SPARSE", "max_map": 5}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_encoders_and_maps(op_type, x, attributes):
    check(*single(op_type, [x], domain=ML, **attributes))


def stumps(modes, **changes):
    """For each mode a tree with one test, of feature 0 against 0.1, and a target of its own."""
    count = len(modes)
    return {
        "nodes_treeids": np.repeat(range(count), 3).tolist(),
        "nodes_nodeids": [0, 1, 2] * count,
        "nodes_featureids": [0, 0, 0] * count,
        "nodes_modes": [each for mode in modes for each in (f"BRANCH_{mode}", "LEAF", "LEAF")],
        "nodes_values": [0.1, 0.0, 0.0] * count,
        "nodes_truenodeids": [1, 0, 0] * count,
        "nodes_falsenodeids": [2, 0, 0] * count,
        "target_treeids": np.repeat(range(count), 2).tolist(),
        "target_nodeids": [1, 2] * count,
        "target_ids": np.repeat(range(count), 2).tolist(),
        "target_weights": np.linspace(-1, 2, 2 * count).tolist(),
        "n_targets": count,
    } | changes


MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
EDGES = np.array([[0.1], [np.float32(0.1)], [0.09999999], [0.10000001], [np.nan], [np.inf], [-np.inf]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"nodes_missing_value_tracks_true": [1, 0, 0] * 6},
        {"nodes_values": [-np.inf, 0.0, 0.0] * 6},
        {"aggregate_function": "AVERAGE", "base_values": [1.0] * 6, "post_transform": "SOFTMAX"},
        {"aggregate_function": "MIN", "target_ids": [0, 1, 1] * 4},
        {"aggregate_function": "MAX", "target_ids": [0] * 12, "n_targets": 1},
    ],
    ids=lambda each: ",".join(each),
)
def test_every_test_of_a_tree_at_its_edges(dtype, changes):
    check(*single("TreeEnsembleRegressor", [EDGES.astype(dtype)], domain=ML, **stumps(MODES, **changes)))


def test_thresholds_in_double_precision():
    exact = {"nodes_values": None, "nodes_values_as_tensor": numpy_helper.from_array(np.array([0.1, 0, 0] * 6))}
    check(*single("TreeEnsembleRegressor", [EDGES], domain=ML, **stumps(MODES, **exact)))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "node that does not exist"),
        ({"target_ids": [0, 1]}, "target that does not exist"),
        ({"nodes_featureids": [4, 0, 0]}, "read 5 features, but the input has 1"),
        ({"nodes_nodeids": [0, 1]}, "differ in length"),
        ({"post_transform": "CUBE"}, "not 'CUBE'"),
    ],
)
def test_a_broken_tree_is_refused(changes, words):
    with pytest.raises(gpuep.GpuepError, match=f"'it'.*{words}"):
        run(*single("TreeEnsembleRegressor", [EDGES], domain=ML, **stumps(["LEQ"], **changes)))


@pytest.mark.parametrize("kind", ["keys_int64s", "keys_floats"])
def test_many_scattered_keys(kind):
    values = np.random.default_rng(0).integers(-(2**62), 2**62, 9000)
    values = np.r_[0, values, values[:99] + 1] if kind == "keys_int64s" else np.float32(np.r_[0, values, -0.0])
    check(*single("LabelEncoder", [values], domain=ML, values_int64s=range(5000), **{kind: values[:5000].tolist()}))
