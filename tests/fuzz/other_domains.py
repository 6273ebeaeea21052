"""Small models of `com.microsoft` and `ai.onnx.ml`, for which ONNX has few node tests or none."""

import numpy as np

from tests.support import narrow_models
from tests.support.classical import one_node, random_forest
from tests.support.contrib_operators import single
from tests.support.onnx_models import normal

TOKENS, ROWS = (normal(2, 3, 8), "b s 8"), normal(5, 3)
IDS, MASK = (np.int32([[1, 4, 0], [2, 2, 3]]), "b s"), (np.int32([[1, 1, 1], [1, 0, 0]]), "b s")


def _fused():
    vector, table, past = normal(8), normal(6, 2), (normal(2, 1, 6, 4), "b 1 t 4")
    narrow, lengths = (normal(2, 3, 4), "b s 4"), (np.int32([2, 1]), "b")
    grouped = TOKENS, narrow, narrow, past, past, lengths, np.int32(3), table, table
    embedded = IDS, None, normal(5, 8), normal(6, 8), None, vector, vector, MASK
    return [
        single("Attention", TOKENS, normal(8, 24), normal(24), MASK, num_heads=2, unidirectional=1),
        single("MultiHeadAttention", *[TOKENS] * 3, normal(24), MASK, outputs=3, num_heads=2),
        single(
            "GroupQueryAttention", *grouped, outputs=3, num_heads=2, kv_num_heads=1, do_rotary=1
        ),
        single("RotaryEmbedding", TOKENS, IDS, table, table, num_heads=2, interleaved=1),
        single("SkipLayerNormalization", TOKENS, TOKENS, vector, vector, outputs=4, epsilon=0.1),
        single("EmbedLayerNormalization", *embedded, outputs=2),
        single("FusedMatMul", TOKENS, normal(4, 8), transB=1, alpha=0.5),
        single(
            "FusedConv", TOKENS, normal(2, 3, 3), activation="Clip", activation_params=[0.0, 6.0]
        ),
    ]


def _narrow():
    models = (narrow_models.product_model(x, 64, 80) for x in narrow_models.PRODUCTS.values())
    return [(model, {"x": normal(2, 64)}) for model in models]


def _classical():
    random, labels = np.random.default_rng(0), {"classlabels_strings": ["a", "b", "c"]}
    votes = random_forest(random, "class", lambda tree: {tree % 3: 1.0}, depth=3)
    amounts = random_forest(random, "target", lambda _: {0: 0.5}, depth=3)
    svm = {"kernel_type": "RBF", "kernel_params": [0.5, 0.0, 3.0], "support_vectors": normal(9)}
    pairs = dict.fromkeys(("rho", "prob_a", "prob_b"), normal(3)) | {"coefficients": normal(6)}
    nodes = {
        "TreeEnsembleClassifier": votes | labels,
        "TreeEnsembleRegressor": amounts | {"n_targets": 1, "base_values": [1.0]},
        "LinearClassifier": labels | {"coefficients": normal(9), "intercepts": normal(3)},
        "LinearRegressor": {"coefficients": normal(6), "targets": 2, "post_transform": "SOFTMAX"},
        "SVMClassifier": svm | labels | pairs | {"vectors_per_class": [1, 1, 1]},
        "SVMRegressor": svm | {"n_supports": 3, "coefficients": normal(3), "rho": [1.0]},
        "Scaler": {"offset": normal(3), "scale": normal(3)},
        "Imputer": {"imputed_value_floats": normal(3), "replaced_value_float": 0.0},
        "OneHotEncoder": {"cats_int64s": [0, 1], "zeros": 1},
        "LabelEncoder": {"keys_floats": [0.0, 1.0], "values_strings": ["a", "b"]},
        "FeatureVectorizer": {"inputdimensions": [4]},
        "ZipMap": labels,
    }
    return [(one_node(name, ROWS, **each), {"x": ROWS}) for name, each in nodes.items()]


def families():
    """Three lists of models, each with its inputs."""
    return _fused(), _narrow(), _classical()
