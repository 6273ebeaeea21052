"""Picks a window's next token from the logits, under Whisper's rules for timestamps."""

from collections.abc import Sequence

import numpy as np

from npu.isa.dtypes import Array
from npu.tasks.audio.whisper.settings import SpecialTokens

# Text is a loop if it ends in a phrase that is repeated this often, and for this many tokens.
LOOP_REPEATS, LOOP_TOKENS = 8, 96


def log_sum_exp(scores: Array) -> float:
    most = float(scores.max())
    return most if most == -np.inf else most + float(np.log(np.exp(scores - most).sum()))


def allowed(logits: Array, earlier: Sequence[int], special: SpecialTokens, timed: bool) -> Array:
    """The logits, with minus infinity for what may not follow the window's `earlier` tokens."""
    scores = logits.copy()
    scores[special.suppress_tokens or []] = -np.inf
    if not earlier:
        scores[special.begin_suppress_tokens or []] = -np.inf
    if timed:
        _keep_timestamps_in_order(scores, earlier, special)
        first = special.first_timestamp
        if log_sum_exp(scores[first:]) > scores[:first].max():  # Some timestamp is likeliest.
            scores[:first] = -np.inf
    return scores


def _keep_timestamps_in_order(
    scores: Array, earlier: Sequence[int], special: SpecialTokens
) -> None:
    """A segment is a timestamp, text, and a later timestamp. The next may start at that one."""
    first = special.first_timestamp
    scores[special.no_timestamps] = -np.inf
    if not earlier:
        scores[:first] = -np.inf
        if special.max_initial_timestamp_index is not None:
            scores[first + special.max_initial_timestamp_index + 1 :] = -np.inf
        return
    latest = max(earlier)
    if earlier[-1] < first:
        scores[first : latest + 1] = -np.inf
    elif len(earlier) == 1 or earlier[-2] >= first:
        scores[first:] = -np.inf
    else:
        scores[: special.end] = scores[first:latest] = -np.inf


def pick(scores: Array, temperature: float, random: np.random.Generator) -> tuple[int, float]:
    """A token, and the logarithm of its probability at a temperature of one."""
    noisy = scores + temperature * random.gumbel(size=len(scores)) if temperature else scores
    token = int(noisy.argmax())
    return token, float(scores[token]) - log_sum_exp(scores)


def loop_length(text: Sequence[int]) -> int:
    """If the text ends in a loop, how many of its last tokens only repeat. Otherwise zero."""
    if len(text) >= LOOP_TOKENS:
        for period in range(1, len(text) // LOOP_REPEATS + 1):
            length = max(period * LOOP_REPEATS, LOOP_TOKENS)
            if text[-length:-period] == text[period - length :]:
                return length - period
    return 0
