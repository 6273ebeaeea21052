"""What a child process does with a .stcm file: all that a user might, short of serving it."""

import logging
from contextlib import redirect_stdout, suppress
from io import StringIO
from unittest.mock import patch

import numpy as np

import npu
from npu.compiler.general import breaks_ties
from npu.errors import ModelError, NpuError, ProgramError
from npu.runtime.execution import flow
from npu.runtime.loading.models import open_model
from npu.runtime.programs import executables
from npu.tools.inspect import inspect
from tests.fuzz.child import SMALL_CARD
from tests.support.guard_pages import GuardedExecutor

_MAX_INPUT_ELEMENTS = 1 << 20


def use(path, feeds, rng):
    """Gives a word for how far the file came."""
    try:
        model = open_model(path)
    except ModelError:
        return "damaged"
    logging.disable()
    listing = rng.choice(["as_json", "graph", "schedule", "program"])
    executor, clusters = rng.choice(["jit", "jit", "reference"]), rng.choice([1, 1, 1, 2])
    with (
        patch.dict(executables.EXECUTORS, jit=GuardedExecutor),
        patch("npu.tools.inspect.STCP920", SMALL_CARD),
        patch("npu.runtime.ahead_of_time.STCP920", SMALL_CARD),
        patch.object(flow, "MAX_TRIPS", 50),  # A loop without end is stopped too slowly.
    ):
        with suppress(NpuError), redirect_stdout(StringIO()):
            inspect(model, **{listing: rng.random() < 0.8})
        try:
            if model.decoder:
                with npu.TextGenerator(model, threads=1) as generator:
                    list(generator.generate("Once upon a time " * 6, max_tokens=2))
                return "generated"
            session = npu.InferenceSession(model, executor=executor, clusters=clusters)
            feeds = {x.name: _suited(feeds.get(x.name), x) for x in session.get_inputs()}
            outputs = session.run(None, feeds)
            if rng.random() < 0.1:
                str(npu.profile(model, feeds))
        except NpuError as error:
            return "refused by the verifier" if type(error) is ProgramError else "refused later"
    is_general = breaks_ties(model.graph, {name: x.shape for name, x in feeds.items()})
    for output, info in zip(outputs, session.get_outputs(), strict=True):
        if info.name in model.edge.maps:
            assert all(row.keys() == set(model.edge.maps[info.name]) for row in output)
            continue
        assert output.dtype == info.dtype
        assert is_general or output.ndim == len(info.shape)
    return "ran"


def _suited(tensor, info):
    """Of the type and the fixed lengths that the file now asks for, unless that is too much."""
    if tensor is None or (tensor.dtype.kind == "U" and np.dtype(info.dtype).kind != "O"):
        tensor = np.ones(2)
    lengths = zip(info.shape, (*tensor.shape, *[2] * len(info.shape)), strict=False)
    shape = [asked if isinstance(asked, int) else own for asked, own in lengths]
    if np.prod([size or 1 for size in shape], dtype=object) > _MAX_INPUT_ELEMENTS:
        return tensor
    with np.errstate(all="ignore"):
        return np.resize(tensor, shape).astype(info.dtype)
