"""`stc run`."""

from typing import Annotated

import typer

from npu.progress import working_on
from npu.tools.options import (
    Clusters,
    Inputs,
    KeepFp32,
    Kernels,
    Level,
    Model,
    Output,
    OutputsAsJson,
    Precision,
    StrictFp16,
    Threads,
    Watch,
)


def run(
    model: Model,
    inputs: Inputs = None,
    output: Output = None,
    precision: Precision = None,
    level: Level = None,
    keep_fp32: KeepFp32 = None,
    kernels: Kernels = None,
    strict_fp16: StrictFp16 = False,
    watch: Watch = None,
    clusters: Clusters = 1,
    threads: Threads = None,
    executor: Annotated[str, typer.Option(help="jit, or the slow reference interpreter.")] = "jit",
    as_json: OutputsAsJson = False,
) -> None:
    """Run a model once on the card, on tensors from NumPy files."""
    from npu.compiler.options import CompileOptions
    from npu.runtime.load import load_model
    from npu.runtime.user_files.kernel_lists import kernels_of
    from npu.runtime.user_files.node_lists import node_names
    from npu.runtime.user_files.tensor_files import (
        check_writable,
        describe,
        read_inputs,
        to_json,
        write_outputs,
    )

    options = CompileOptions(
        precision,
        node_names(keep_fp32),
        tuple(watch or ()),
        level=level,
        kernels=kernels_of(kernels),
    )
    loaded = load_model(
        model,
        options,
        clusters=clusters,
        threads=threads,
        executor=executor,
        strict_fp16=strict_fp16,
    )
    feeds = read_inputs(inputs or [], [info.name for info in loaded.inputs])
    if output is not None:  # Now, or the run's results would be lost.
        check_writable(output, len(loaded.outputs))
    with working_on("Running"):
        outputs = loaded.run(feeds)
    if output is not None:
        write_outputs(output, outputs)
    print(to_json(outputs) if as_json else describe(outputs))
