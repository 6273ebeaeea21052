"""The figures of a language model: its time to first token, and its tokens a second."""

from collections.abc import Sequence
from dataclasses import dataclass

from npu.compiler.compiled import CompiledModel
from npu.compiler.decoding.chunks import UniformStep, prefill_steps
from npu.emulator.timing.pmu import is_extrapolated
from npu.hardware.spec import CardSpec
from npu.isa.costs import Engine
from npu.profiling.steps import StepCost, StepTimer
from npu.tools.estimate.figures import narrow_weights


@dataclass(frozen=True)
class GenerationEstimate:
    """The fields are the keys of `--json`. All but `card_tokens_per_s` are of one NPC cluster.

    The prefill is of one prompt alone. The decode step is the first after `batch` such prompts.
    """

    card: str
    precision: str
    level: int
    prompt_tokens: int
    batch: int
    time_to_first_token_ms: float
    prefill_tokens_per_s: float
    prefill_bound_by: str
    inter_token_latency_ms: float
    tokens_per_s: float
    card_tokens_per_s: float
    decode_bound_by: str
    extrapolated: bool
    narrow_weights: list[str]
    memory_bytes: dict[str, int]


def estimate_generation(
    compiled: CompiledModel, spec: CardSpec, prompt_tokens: int, batch: int
) -> GenerationEstimate:
    assert compiled.decoder
    timer, step = StepTimer(compiled, spec), UniformStep(batch, 1, prompt_tokens)
    decode = timer.cost(step)
    prefill = list(map(timer.cost, prefill_steps(prompt_tokens)))
    hertz = spec.frequency_mhz * 1e6
    prefill_s, decode_s = sum(x.cycles.total for x in prefill) / hertz, decode.cycles.total / hertz
    return GenerationEstimate(
        card=spec.product,
        precision=compiled.precision,
        level=compiled.level,
        prompt_tokens=prompt_tokens,
        batch=batch,
        time_to_first_token_ms=1000 * prefill_s,
        prefill_tokens_per_s=prompt_tokens / prefill_s,
        prefill_bound_by=_busiest(prefill),
        inter_token_latency_ms=1000 * decode_s,
        tokens_per_s=batch / decode_s,
        card_tokens_per_s=spec.clusters * batch / decode_s,
        decode_bound_by=_busiest([decode]),
        extrapolated=is_extrapolated(decode.totals, compiled.precision == "fp32"),
        narrow_weights=narrow_weights(compiled),
        memory_bytes={
            "weights": len(compiled.weights),
            "kv_cache": batch * step.blocks * compiled.decoder.block_bytes,
            "ddr": max(each.ddr_bytes for each in (*prefill, decode)),
        },
    )


def _busiest(costs: Sequence[StepCost]) -> str:
    return max(Engine, key=lambda engine: sum(x.cycles.busy[engine] for x in costs)).value
