"""The command line of `stc estimate`."""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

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
    """
    from npu.compiler.ir.named_axes import all_shapes
    from npu.compiler.multicluster.plan import plan_split
    from npu.compiler.options import CARD_PRECISION
    from npu.runtime.loading.models import open_model, user_options
    from npu.tools.estimate import figures, output

    spec = STCP920 if card is None else read_spec_file(card)
    shapes, lengths = options.parse_shapes(shape), options.parse_lengths(dim)
    sizes = [] if batch is None else _batch_sizes(batch)
    chosen = user_options(precision, level, keep_fp32, kernels, shapes=shapes, dims=lengths)
    compiled = open_model(model, replace(chosen, default_precision=CARD_PRECISION))
    if sizes:
        compiled = compiled.taking(figures.at_batch(compiled, shapes, lengths, sizes[0]))
    plan = plan_split(compiled, clusters, spec)
    if plan.warning:
        print(f"warning: {plan.warning}", file=sys.stderr)
    if not sizes:
        shapes = all_shapes(compiled.axes, shapes, lengths)
        with working_on("Estimating"):
            one = figures.estimate(compiled, shapes, spec, plan)
        print(_json(asdict(one)) if as_json else "\n".join(output.one_estimate(one, spec)))
        return
    done = []
    try:
        for size in sizes:
            batched = figures.at_batch(compiled, shapes, lengths, size)
            with working_on(f"Estimating batch {size}"):
                done.append(figures.estimate(compiled, batched, spec, plan))
    except NpuError as error:
        if done:
            raise type(error)(f"at batch {sizes[len(done)]}: {error}") from error
        raise
    finally:  # A sweep often ends at a batch that does not fit. Those before it still stand.
        if done:
            print(_json(list(map(asdict, done))) if as_json else "\n".join(output.sweep(done)))


def _batch_sizes(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 10 and int(word) for word in words):
        raise InputError(f"--batch {quoted(text)}: expected positive numbers, such as 1,2,4")
    return list(map(int, words))


def _json(value: object) -> str:
    return json.dumps(value, indent=2)
