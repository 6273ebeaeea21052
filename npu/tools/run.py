"""`stc run`."""

from typing import Annotated

import typer

from npu.progress import working_on
from npu.tools import options


def run(
    model: options.Model,
    inputs: options.Inputs = None,
    output: options.Output = None,
    precision: options.Precision = None,
    level: options.Level = None,
    keep_fp32: options.KeepFp32 = None,
    kernels: options.Kernels = None,
    strict_fp16: options.StrictFp16 = False,
    watch: options.Watch = None,
    clusters: options.Clusters = 1,
    threads: options.Threads = None,
    executor: Annotated[str, typer.Option(help="jit, or the slow reference interpreter.")] = "jit",
    as_json: options.OutputsAsJson = False,
) -> None:
    """Run a model once on the card, on tensors from NumPy files."""
    from npu.runtime.load import loader
    from npu.runtime.loading.models import open_tensor_model, user_options
    from npu.runtime.user_files import tensor_files

    chosen = user_options(precision, level, keep_fp32, kernels, watch)
    loaded = loader(clusters, threads, executor, strict_fp16)(open_tensor_model(model, chosen))
    dtypes = {each.name: each.dtype for each in loaded.inputs}
    feeds = tensor_files.read_typed_inputs(inputs or [], dtypes)
    if output is not None:  # Now, or the run's results would be lost.
        sources = tensor_files.input_paths(inputs or [], list(dtypes))
        tensor_files.check_writable(output, len(loaded.outputs), sources)
    with working_on("Running"):
        outputs = loaded.run(feeds)
    if output is not None:
        tensor_files.write_outputs(output, outputs)
    print(tensor_files.to_json(outputs) if as_json else tensor_files.describe(outputs))
