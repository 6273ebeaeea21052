"""What a child process does with an ONNX file: compile it, save it, open that and run it."""

import logging
from unittest.mock import patch

import npu
from npu.compiler.lowering.phasing import waves
from npu.compiler.options import CompileOptions
from npu.errors import NpuError, ProgramError
from npu.runtime.execution import flow
from npu.runtime.loading.models import open_model


def use(path, feeds, rng):
    """Gives a word for how far the file came."""
    logging.disable()
    try:
        model = open_model(path, CompileOptions(rng.choice(["fp16", "fp32"])))
    except NpuError:
        return "refused"
    if rng.random() < 0.2:
        model.save(path.with_suffix(".stcm"))
        model = open_model(path.with_suffix(".stcm"))
    # The JIT spends most of a case's time in LLVM.
    executor = rng.choice(["jit", "reference", "reference", "reference"])
    try:
        with (  # Work just short of the real limits takes minutes.
            patch.multiple(flow, MAX_TRIPS=50, MAX_SCANNED_ITEMS=1000),
            patch.object(waves, "MAX_TILES", 2000),
        ):
            session = npu.InferenceSession(model, executor=executor)
            outputs = session.run(
                None, {x.name: feeds.get(x.name, 0) for x in session.get_inputs()}
            )
    except ProgramError:
        raise  # The compiler made a program that is wrong.
    except NpuError:
        return "refused for its inputs"
    for output, info in zip(outputs, session.get_outputs(), strict=True):
        if isinstance(output, list):
            assert info.type.startswith("seq(map(")
            continue
        assert (output.dtype, output.ndim) == (info.dtype, len(info.shape))
        assert all(a == b for a, b in zip(output.shape, info.shape, strict=True) if type(b) is int)
    return "ran"
