"""A language model's steps, for the tools: what one costs the card, and inputs made up for it."""

from typing import NamedTuple

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.decoding.chunks import UniformStep, prefill_steps
from npu.compiler.decoding.step import KV_CACHE, Decoder
from npu.compiler.lowering.looped.assumptions import NotLoopableError
from npu.compiler.lowering.phasing.waves import MAX_TILES
from npu.compiler.lowering.scheduled import check_fits
from npu.emulator.timing.loops import LoopTimer
from npu.emulator.timing.pmu import Cycles
from npu.errors import InputError, ModelError, check_positive, quoted
from npu.hardware.spec import CardSpec
from npu.isa.dtypes import Array
from npu.isa.looped.layout import Layout
from npu.isa.looped.registers import Registers
from npu.isa.program import Totals
from npu.runtime.decoding import Chunk, step_feeds

PROMPT_TOKENS = 256


class StepCost(NamedTuple):
    """`ddr_bytes` has the weights, the step's tensors and its sequences' blocks."""

    totals: Totals
    cycles: Cycles
    trips: int
    ddr_bytes: int


class StepTimer:
    """Times the looped program that the engine launches, as the card's counters do."""

    def __init__(self, compiled: CompiledModel, spec: CardSpec) -> None:
        try:
            program = compiled.lower_looped(None, spec)
        except NotLoopableError as error:
            raise ModelError("the card has no program for this model's step") from error
        self._spec, self._weights_bytes, self._registers = spec, len(compiled.weights), Registers()
        self._layout = Layout(program, self._registers)
        self._timer = LoopTimer(program, self._registers)

    def cost(self, step: UniformStep) -> StepCost:
        if (values := self._registers.evaluate(step.sizes)) is None:
            raise InputError("a step of these sizes is too large; use a smaller batch")
        tensors_bytes = self._layout.addresses(values)[-1]
        check_fits(self._spec, self._weights_bytes, tensors_bytes)
        return StepCost(*self._timer.count(values), self._weights_bytes + tensors_bytes)


def prompt_length(decoder: Decoder, given: int | None) -> int:
    """The one that is given, or a default. Either leaves room for a token."""
    if given is None:
        return max(min(PROMPT_TOKENS, decoder.context_length // 2), 1)
    check_positive("the prompt's length", given)
    if given >= decoder.context_length:
        raise InputError(
            f"a prompt of {given} tokens leaves no room in the model's context of "
            f"{decoder.context_length}; give a shorter one"
        )
    return given


def example_feeds(
    compiled: CompiledModel, spec: CardSpec, kind: str, prompt_tokens: int | None, batch: int
) -> dict[str, Array]:
    """For the last "prefill" step of `batch` prompts, or for the "decode" step after it."""
    decoder = compiled.decoder
    assert decoder
    check_positive("batch", batch)
    if kind not in ("prefill", "decode"):
        raise InputError(f'a step is "prefill" or "decode", not {quoted(kind)}')
    length, timer = prompt_length(decoder, prompt_tokens), StepTimer(compiled, spec)
    step = UniformStep(batch, 1, length)
    timer.cost(step)  # Before a vast prompt is cut into chunks.
    if kind == "prefill":
        *_, step = prefill_steps(length, batch)
    if timer.cost(step).trips > MAX_TILES:
        raise InputError("this step is too long to profile; use a smaller batch or prompt")
    tokens = np.random.default_rng(0).integers(decoder.vocabulary, size=(batch, step.tokens))
    tables = np.arange(batch * step.blocks).reshape(batch, step.blocks)
    pairs = zip(tokens.tolist(), tables.tolist(), strict=True)
    feeds = step_feeds([Chunk(own, step.start, blocks, 1) for own, blocks in pairs])
    return feeds | {KV_CACHE: np.zeros((tables.size, decoder.block_elements), np.float32)}
