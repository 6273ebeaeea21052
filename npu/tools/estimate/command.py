"""The command line of `stc estimate`."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from npu.errors import InputError, NpuError, quoted
from npu.hardware.spec import STCP920
from npu.hardware.spec_file import read_spec_file
from npu.progress import working_on
from npu.tools import options


def estimate(
    model: options.Model,
    precision: options.CardPrecision = None,
    shape: options.Shapes = None,
    dim: options.Lengths = None,
    level: options.Level = None,
    keep_fp32: options.KeepFp32 = None,
    kernels: options.Kernels = None,
    weights: options.Weights = None,
    prompt_tokens: options.PromptTokens = None,
    clusters: options.Clusters = 1,
    batch: Annotated[
        str | None, typer.Option(metavar="1,2,4", help="Sweep over these batch sizes.")
    ] = None,
    card: Annotated[
        Path | None,
        typer.Option(metavar="FILE.toml", help="Another card: what differs from the STCP920."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Give JSON: an object or, for a sweep, a list.")
    ] = False,
) -> None:
    """Estimate a model's latency, throughput and memory on the card. It needs no card.

    Times are modelled, on the card's clock.
    An item is one entry along the first axis of the first input.
    For a language model, it gives the time to first token and the tokens a second.
    """
    from npu.compiler.ir.named_axes import all_shapes
    from npu.compiler.multicluster.plan import plan_split
    from npu.profiling.steps import prompt_length
    from npu.runtime.loading.models import open_to_measure, user_options
    from npu.tools.estimate import figures, output
    from npu.tools.estimate.generation import estimate_generation

    spec = STCP920 if card is None else read_spec_file(card)
    shapes, lengths = options.parse_shapes(shape), options.parse_lengths(dim)
    sizes = [] if batch is None else _batch_sizes(batch)
    chosen = user_options(
        precision, level, keep_fp32, kernels, shapes=shapes, dims=lengths, weights=weights
    )
    compiled = open_to_measure(model, chosen)
    if compiled.decoder:
        if shapes or lengths or clusters > 1:
            raise InputError(
                "a language model takes --prompt-tokens and --batch, not --shape, --dim or "
                "--clusters"
            )
        length = prompt_length(compiled.decoder, prompt_tokens)
        at_batch = partial(estimate_generation, compiled, spec, length)
        if sizes:
            _sweep(sizes, at_batch, output.generation_sweep, as_json)
        else:
            _single(partial(at_batch, 1), partial(output.one_generation, spec=spec), as_json)
        return
    if prompt_tokens is not None:
        raise InputError("--prompt-tokens is for language models; give this one --shape or --dim")
    if sizes:
        compiled = compiled.taking(figures.at_batch(compiled, shapes, lengths, sizes[0]))
    plan = plan_split(compiled, clusters, spec)
    if plan.warning:
        print(f"warning: {plan.warning}", file=sys.stderr)
    at_shapes = partial(figures.estimate, compiled, spec=spec, plan=plan)
    if sizes:
        batched = partial(figures.at_batch, compiled, shapes, lengths)
        _sweep(sizes, lambda size: at_shapes(batched(size)), output.sweep, as_json)
    else:
        whole = all_shapes(compiled.axes, shapes, lengths)
        _single(partial(at_shapes, whole), partial(output.one_estimate, spec=spec), as_json)


def _single(make: Callable[[], Any], lines: Callable[[Any], Iterable[str]], as_json: bool) -> None:
    with working_on("Estimating"):
        one = make()
    print(_json(asdict(one)) if as_json else "\n".join(lines(one)))


def _sweep(
    sizes: Sequence[int],
    make: Callable[[int], Any],
    lines: Callable[[Sequence[Any]], Iterable[str]],
    as_json: bool,
) -> None:
    done = []
    try:
        for size in sizes:
            with working_on(f"Estimating batch {size}"):
                done.append(make(size))
    except NpuError as error:
        if done:
            raise type(error)(f"at batch {sizes[len(done)]}: {error}") from error
        raise
    finally:  # A sweep often ends at a batch that does not fit. Those before it still stand.
        if done:
            print(_json(list(map(asdict, done))) if as_json else "\n".join(lines(done)))


def _batch_sizes(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 10 and int(word) for word in words):
        raise InputError(f"--batch {quoted(text)}: expected positive numbers, such as 1,2,4")
    return list(map(int, words))


def _json(value: object) -> str:
    return json.dumps(value, indent=2)
