"""Small ensembles and stateful models, with configurations as they are written for Triton."""

import numpy as np

from serving.core.request import SequenceRequest
from tests.support.serving.models import model
from tests.support.serving.rig import put_model

ROW = "data_type: TYPE_FP32 dims: [ 2 ]"
X = np.float32([[1, 2], [3, 4]])


def affine(factor, term=0):
    graph = "affine (float[n,2] x) => (float[n,2] y) { t = Mul (x, factor) y = Add (t, term) }"
    return model(graph, factor=np.float32(factor), term=np.float32(term))


def add():
    return model("add (float[n,2] a, float[n,2] b) => (float[n,2] y) { y = Add (a, b) }")


def history():
    """`y` is the sum so far of `table[id]`, each time halved, so that order matters."""
    graph = """history (int64[n,1] id, float[n,2] before) => (float[n,2] y, float[n,2] after) {
        flat = Squeeze (id, axes)
        row = Gather (table, flat)
        faded = Mul (before, half)
        after = Add (faded, row)
        y = Identity (after)
    }"""
    return model(graph, table=TABLE, half=np.float32(0.5), axes=np.int64([1]))


TABLE = np.float32(np.arange(1, 21).reshape(10, 2))


def after(ids):
    """What `history` gives for the last of these."""
    state = np.zeros((1, 2), np.float32)
    for each in ids:
        state = state * np.float32(0.5) + TABLE[each]
    return state


def history_config(idle_s=3600, strategy="direct {}"):
    return f"""
        max_batch_size: 8
        input [ {{ name: "id" data_type: TYPE_INT64 dims: [ 1 ] }} ]
        output [ {{ name: "y" {ROW} }} ]
        sequence_batching {{
          max_sequence_idle_microseconds: {round(idle_s * 1e6)}
          {strategy}
          state [ {{ input_name: "before" output_name: "after" {ROW} }} ]
        }}"""


def step(name, inputs, outputs, version=-1):
    maps = [("input_map", inputs), ("output_map", outputs)]
    pairs = (f'{x} {{ key: "{k}" value: "{v}" }}' for x, own in maps for k, v in own.items())
    return f'{{ model_name: "{name}" model_version: {version}\n{" ".join(pairs)} }}'


def ensemble_config(*steps, inputs=None, outputs=("y",), max_batch_size=4):
    inputs = inputs or {"x": ROW}
    outputs = outputs if isinstance(outputs, dict) else dict.fromkeys(outputs, ROW)
    tensors = [("input", inputs), ("output", outputs)]
    listed = "\n".join(f'{x} {{ name: "{k}" {v} }}' for x, own in tensors for k, v in own.items())
    return (
        f'platform: "ensemble"\nmax_batch_size: {max_batch_size}\n{listed}\n'
        f"ensemble_scheduling {{ step [\n{','.join(steps)} ] }}"
    )


def chain(*names, **options):
    """Of models that take `x` and give `y`."""
    tensors = ["x", *(f"t{n}" for n in range(1, len(names))), "y"]
    steps = (step(x, {"x": tensors[n]}, {"y": tensors[n + 1]}) for n, x in enumerate(names))
    return ensemble_config(*steps, **options)


# y = 2x + (3x + 1), and its steps are not in the order in which they run.
DIAMOND = ensemble_config(
    step("add", {"a": "left", "b": "right"}, {"y": "y"}),
    step("double", {"x": "x"}, {"y": "left"}),
    step("triple", {"x": "x"}, {"y": "right"}),
    outputs=("y", "left"),
)


def put_config(root, name, config):
    (root / name).mkdir(exist_ok=True, parents=True)
    (root / name / "config.pbtxt").write_text(config)


def put_diamond(root):
    put_model(root, "double", affine(2))
    put_model(root, "triple", affine(3, 1))
    put_model(root, "add", add())
    put_config(root, "diamond", DIAMOND)


async def send(rig, sequence_id, value, *, start=False, end=False, model="history", **options):
    sequence = SequenceRequest(sequence_id, start, end)
    outputs = await rig.infer(model, {"id": np.int64([[value]])}, sequence=sequence, **options)
    return outputs["y"]
