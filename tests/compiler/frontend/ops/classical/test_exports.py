"""What skl2onnx and onnxmltools write by default, with its ZipMap and its string labels."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn import ensemble, linear_model, preprocessing, svm
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA, KernelPCA
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

import npu
from tests.support.classical import assert_same, check, single_threaded
from tests.support.daemons import serve
from tests.support.manuals import run_manual

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

_FEATURES, CLASSES = load_wine(return_X_y=True)
X = (_FEATURES[:, :6] / _FEATURES[:, :6].std(0)).astype(np.float32)
WITH_GAPS = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
NAMES, TWO_CLASSES = np.array(["Barolo", "Grignolino", "Barbera"])[CLASSES], 3 + 2 * (CLASSES > 0)
AMOUNTS = _FEATURES[:, 6]
FEW = {"n_estimators": 10, "random_state": 0}
SCALED = preprocessing.StandardScaler

PIPELINES = {
    "logistic": ([SCALED(), linear_model.LogisticRegression()], X, NAMES),
    "ridge": (
        [SimpleImputer(), preprocessing.RobustScaler(), linear_model.Ridge()],
        WITH_GAPS,
        AMOUNTS,
    ),
    "forest": ([ensemble.RandomForestClassifier(**FEW)], WITH_GAPS, NAMES),
    "binary forest": ([SelectKBest(k=3), ensemble.ExtraTreesClassifier(**FEW)], X, TWO_CLASSES),
    "boosting": ([ensemble.GradientBoostingClassifier(**FEW)], X, NAMES),
    "binary boosting": ([ensemble.GradientBoostingClassifier(**FEW)], X, TWO_CLASSES),
    "tree": ([preprocessing.Binarizer(threshold=4.0), DecisionTreeRegressor()], X, AMOUNTS),
    "svc": ([SCALED(), svm.SVC(probability=True, random_state=0)], X, NAMES),
    "linear svc": ([svm.SVC(kernel="linear")], X, TWO_CLASSES),
    "svr": ([preprocessing.Normalizer(), svm.SVR()], X, AMOUNTS),
    "bayes": ([PCA(3), GaussianNB()], X, NAMES),
    "perceptron": ([SCALED(), MLPClassifier([8], max_iter=20, random_state=0)], X, TWO_CLASSES),
    "neighbours": ([preprocessing.MinMaxScaler(), KNeighborsClassifier()], X, NAMES),
    "kernel pca": ([KernelPCA(3, kernel="rbf")], X, None),
    "clusters": ([SCALED(), KMeans(3, random_state=0)], X, None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPELINES)
def test_a_scikit_learn_pipeline(name):
    steps, x, y = PIPELINES[name]
    fitted = make_pipeline(*steps).fit(x[::2], y if y is None else y[::2])
    check(to_onnx(fitted, x[:1]), {"X": x})


def test_a_missing_value_is_in_no_category():
    known, x = np.float32([[0], [1], [2]]), np.float32([[np.nan], [0], [2]])
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(known)
    (y,) = npu.InferenceSession(to_onnx(encoder, x[:1])).run(None, {"X": x})
    np.testing.assert_array_equal(y, encoder.transform(x))


@pytest.mark.slow
def test_the_manuals_program_runs():
    names = run_manual("models/classical.md")
    assert names["labels"].tolist() == ["setosa"] * 2
    assert names["probabilities"][0]["setosa"] > 0.5


@pytest.fixture(scope="module")
def table_model():
    """A forest on columns of floats, strings and integers; and rows, of which one is unusual."""
    colours = np.array(["red", "rosé", "white"], object)[np.digitize(X[:, 0], [15.5, 16.5])]
    grades = np.array(["high", "low"], object)[(X[:, 1] < 2).astype(int)]
    columns = {"size": WITH_GAPS[:, 2], "colour": colours, "grade": grades, "year": CLASSES % 2}
    prepare = make_column_transformer(
        (make_pipeline(SimpleImputer(), SCALED()), [0]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [1]),
        (preprocessing.OrdinalEncoder(), [2]),
        (preprocessing.OneHotEncoder(), [3]),
    )
    pipeline = make_pipeline(prepare, ensemble.RandomForestClassifier(**FEW))
    pipeline.fit(np.stack(list(columns.values()), 1), NAMES)
    types = [FloatTensorType, StringTensorType, StringTensorType, Int64TensorType]
    inputs = [(name, kind([None, 1])) for name, kind in zip(columns, types, strict=True)]
    colours[0] = "green"
    return to_onnx(pipeline, initial_types=inputs), {k: x[:, None] for k, x in columns.items()}


def test_a_column_transformer_with_strings(table_model):
    labels, probabilities = check(*table_model)
    assert set(labels) == set(probabilities[0]) == set(NAMES)


@pytest.mark.slow
def test_the_daemon_serves_an_export_as_it_is(table_model, tmp_path):
    model, feeds = table_model
    (tmp_path / "wine.onnx").write_bytes(model.SerializeToString())
    with serve(tmp_path / "wine.onnx") as daemon:
        outputs = daemon.infer("wine", feeds)
    labels, maps = single_threaded(model).run(None, feeds)
    assert [each.decode() for each in outputs["output_label"]] == labels.tolist()
    probabilities = np.array([list(row.values()) for row in maps], np.float32)
    assert_same([outputs["output_probability"]], [probabilities])


@pytest.mark.large
@pytest.mark.parametrize("y", [CLASSES, CLASSES % 2, AMOUNTS], ids=["classes", "binary", "amounts"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "lightgbm with categories"])
def test_a_gradient_boosting_library(library, y):
    import lightgbm
    import onnxmltools
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType as Floats

    x = np.column_stack([WITH_GAPS, np.floor(_FEATURES[:, 9])]).astype(np.float32)
    kind, inputs = "Regressor" if y is AMOUNTS else "Classifier", [("x", Floats([None, 7]))]
    if library == "xgboost":
        fitted = getattr(xgboost, f"XGB{kind}")(n_jobs=1).fit(x, y)
        model = onnxmltools.convert_xgboost(fitted, initial_types=inputs)
    else:
        settings = {"n_jobs": 1, "verbose": -1, "min_child_samples": 3, "min_data_per_group": 3}
        categories = [6] if library.endswith("categories") else []
        fitted = getattr(lightgbm, f"LGBM{kind}")(**settings).fit(
            x, y, categorical_feature=categories
        )
        model = onnxmltools.convert_lightgbm(fitted, initial_types=inputs)
    check(model, x)
