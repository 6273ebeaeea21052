"""Cuts a window's tokens into segments at their timestamps."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class Span(NamedTuple):
    """`start` and `end` count timestamps from the window's start. With no `end`, it is open."""

    tokens: Sequence[int]
    start: int
    end: int | None


def spans_of(tokens: Sequence[int], first_timestamp: int) -> tuple[list[Span], int | None]:
    """Also gives the timestamp at which the next window starts, or None if this one is used up.

    Text after the last pair of timestamps was cut off by the window's end, so the next reads it.
    """
    times = [token - first_timestamp for token in tokens]
    cuts = [n + 1 for n, pair in enumerate(pairwise(times)) if min(pair) >= 0]
    if not cuts:
        last = next((each for each in reversed(times) if each >= 0), 0)
        return [Span(tokens, 0, last or None)], None
    is_finished = times[-2] < 0 <= times[-1]
    ends = [*cuts, len(tokens)] if is_finished else cuts
    spans = [Span(tokens[a:b], times[a], times[b - 1]) for a, b in pairwise([0, *ends])]
    if is_finished:
        return spans, None
    spans[-1] = spans[-1]._replace(tokens=[*spans[-1].tokens, tokens[cuts[-1]]])
    return spans, spans[-1].end
