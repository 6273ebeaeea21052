"""Judges a model on samples: its real program's outputs, and each of its nodes in a replay."""

from collections.abc import Sequence

from npu.compiler.analysis.batch_axis import keeps_rows_independent
from npu.compiler.frontend.tensors import OnnxModel
from npu.compiler.ir.custom_primitive import CustomOperator
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.primitives import Contract
from npu.errors import InputError
from npu.runtime.loading.calibration import sample_runs
from npu.runtime.programs.signature import Signature
from npu.tools.hpaa.comparison import NodeComparison
from npu.tools.hpaa.parts import with_computable_tensors
from npu.tools.hpaa.replay import Replay
from npu.tools.hpaa.report import Feeds, NodeReport, Report
from npu.tools.hpaa.subject import Method, Subject, subject_of
from npu.tools.hpaa.trial import numbered, reference_outputs, run_trial

# A batch is split, so that the memory for tensors does not grow with the number of samples.
_ROWS_IN_A_RUN = 8
_FP16 = Method()


def analyse(
    source: OnnxModel,
    samples: Feeds,
    keep_fp32: Sequence[str],
    tolerance: float,
    kernels: Sequence[CustomOperator] = (),
    method: Method = _FP16,
) -> Report:
    subject = subject_of(source, samples, keep_fp32, kernels, method)
    runs = _runs(samples, subject.real)
    nothing: list[Feeds] = [{} for _ in runs]
    other = method.reference
    expected = reference_outputs(other, kernels, subject.real, runs) if other else nothing
    trial = run_trial(subject.real, runs)
    rounded = frozenset() if method.int8 else trial.rounded
    replay = Replay(rounded, _fp16_products(subject, rounded) if method.fp16_sums else ())
    graph = with_computable_tensors(subject.replayed)
    comparison = NodeComparison(source.proto, graph, replay, tolerance)
    # The real program accumulates in FP32, so with FP16 sums only the replay has the outputs.
    findings = map(comparison.run, runs, nothing if method.fp16_sums else trial.outputs, expected)
    nodes, outputs = next(findings)
    for more_nodes, more_outputs in findings:
        nodes = list(map(NodeReport.worst, nodes, more_nodes))
        outputs = {name: each.worst(more_outputs[name]) for name, each in outputs.items()}
    return Report(
        nodes=nodes,
        outputs=outputs,
        overflow=trial.overflow,
        fp16_share=trial.fp16_share,
        int8_share=trial.int8_share,
        lacking_headroom=comparison.lacking_headroom(),
        tolerance=tolerance,
        is_nan_in_fp32=comparison.gave_nan,
        precision="int8" if method.int8 else "fp16",
        fp16_sums=method.fp16_sums,
        is_quantised_already=method.int8 and method.calibration is None,
        has_reference=other is not None,
    )


def _fp16_products(subject: Subject, rounded: frozenset[str]) -> set[str]:
    """The `numbered` origins of the products that have an FP16 operand, and are not kept."""
    pairs = zip(subject.replayed.nodes, numbered(subject.replayed).nodes, strict=True)
    products = (x for node, x in pairs if isinstance(x.op, Contract) and node not in subject.kept)
    return {x.origin for x in products if any(each.origin in rounded for each in x.inputs)}


def _runs(samples: Feeds, graph: Graph) -> list[Feeds]:
    signature = Signature(graph)
    try:
        signature.check_tensors(samples)
    except InputError:
        if runs := list(sample_runs(dict(samples), signature)):
            return [*runs]
        raise
    if not samples or not keeps_rows_independent(graph):
        return [samples]
    starts = range(0, max(map(len, samples.values())) or 1, _ROWS_IN_A_RUN)
    return [{name: x[n : n + _ROWS_IN_A_RUN] for name, x in samples.items()} for n in starts]
