"""Chooses tokens from logits, with the settings applied in transformers' order.

It runs for every token over the whole vocabulary, so it makes few passes and no full sort.
"""

from collections.abc import Collection, Sequence

import numpy as np

from npu.errors import ModelError
from npu.generation.requests import Logprobs, Sampling
from npu.isa.dtypes import Array

# Below this temperature, sampling is greedy, as in vLLM.
_GREEDY_BELOW = 1e-5
_GROUP = 256
_COLUMNS = 1024
# The nucleus is looked for first among tokens with this share of the likeliest's probability.
_LIKELY = 1e-3
# Of a weight's logarithm. Lower ones would be subnormal, which is slow, and are never drawn.
_LOWEST_EXPONENT = -80


class Sampler:
    """One sequence's. A token uses a fixed amount of its random stream, and of no other's."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], eos_ids: Collection[int]) -> None:
        self._sampling = sampling
        self._temperature = 1.0 if sampling.temperature is None else float(sampling.temperature)
        self._top_p = 1.0 if sampling.top_p is None else float(sampling.top_p)
        self._top_k = max(int(sampling.top_k or 0), 0)
        self._repetition = float(sampling.repetition_penalty or 1)
        self._random = None
        if self._temperature >= _GREEDY_BELOW:
            seed = None if sampling.seed is None else int(sampling.seed) % 2**64
            self._random = np.random.default_rng(seed)
        self._biased = np.array(list(sampling.logit_bias), np.intp)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self._eos_ids = list(eos_ids)
        self._seen = _Counts(prompt) if self._repetition != 1 else None
        is_counted = sampling.presence_penalty or sampling.frequency_penalty
        self._generated = _Counts(()) if is_counted else None
        self._count = 0

    def choose(self, logits: Array) -> int:
        """The next token, which the penalties then count. The logits are left as they are."""
        scores = self._adjusted(logits)
        token = _best(scores)
        if self._random:
            token = _draw(*self._weights(scores, scores[token]), len(scores), self._random)
        self._count += 1
        for counts in (self._seen, self._generated):
            if counts:
                counts.add(token)
        return token

    def _adjusted(self, logits: Array) -> Array:
        sampling = self._sampling
        bans_eos = self._count < sampling.min_tokens
        if not (len(self._biased) or self._seen or self._generated or bans_eos):
            return logits
        scores = logits.copy()
        scores[self._biased] += self._biases
        if self._seen:
            seen = scores[self._seen.tokens]
            penalised = np.where(seen < 0, seen * self._repetition, seen / self._repetition)
            scores[self._seen.tokens] = penalised
        if self._generated:
            by_frequency = float(sampling.frequency_penalty) * self._generated.counts
            scores[self._generated.tokens] -= by_frequency + float(sampling.presence_penalty)
        if bans_eos:
            scores[self._eos_ids] = -np.inf
        return scores

    def _weights(self, scores: Array, highest: float) -> tuple[Array | None, Array]:
        """The tokens that can be drawn, or None for all, and their weights. The largest is 1."""
        tokens = None
        if 0 < self._top_k < len(scores):
            tokens = _highest(scores, self._top_k)
            scores = scores[tokens]
        weights = _relative_weights(scores, highest, self._temperature)
        least = float(self._sampling.min_p or 0)
        if self._top_p < 1:
            least = max(least, _least_in_nucleus(weights, self._top_p))
        if not least:
            return tokens, weights
        kept = np.flatnonzero(weights >= least)
        return kept if tokens is None else tokens[kept], weights[kept]


class _Counts:
    """How often each token has occurred, as arrays that can index the logits."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens, self.counts = np.unique(np.array(tokens, np.intp), return_counts=True)

    def add(self, token: int) -> None:
        if len(found := np.flatnonzero(self.tokens == token)):
            self.counts[found] += 1
        else:
            self.tokens, self.counts = np.append(self.tokens, token), np.append(self.counts, 1)


def logprobs_of(logits: Array, token: int, top_count: int) -> Logprobs:
    highest = logits[_best(logits)]
    log_total = float(highest) + float(np.log(_relative_weights(logits, highest, 1).sum()))
    top: list[int] = []
    if top_count:
        likeliest = _highest(logits, min(top_count, len(logits)))
        top = likeliest[np.argsort(-logits[likeliest], kind="stable")[:top_count]].tolist()
    pairs = tuple((each, float(logits[each]) - log_total) for each in top)
    return Logprobs(token, float(logits[token]) - log_total, pairs)


def _best(scores: Array) -> int:
    token = int(scores.argmax())  # It is the first NaN, if there is one.
    if not np.isfinite(scores[token]):
        raise ModelError("the model's logits are NaN or infinite for this prompt")
    return token


def _relative_weights(scores: Array, highest: float, temperature: float) -> Array:
    with np.errstate(over="ignore"):
        exponents: Array = scores - highest
    is_negligible = None
    if exponents.min() < (lowest := _LOWEST_EXPONENT * temperature):
        is_negligible = exponents < lowest
        np.maximum(exponents, lowest, out=exponents)
    if temperature != 1:
        exponents *= 1 / temperature
    np.exp(exponents, out=exponents)
    if is_negligible is not None:
        exponents *= ~is_negligible
    return exponents


def _highest(scores: Array, count: int) -> Array:
    """The tokens with the `count` highest scores, and any that tie with the last, by id."""
    tokens = None
    if 4 * count <= _COLUMNS <= len(scores) // 4:
        # At least `count` tokens reach the count-th highest of some columns' maxima.
        maxima = scores[: len(scores) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
        tokens = np.flatnonzero(scores >= np.partition(maxima, -count)[-count])
        scores = scores[tokens]
    kept = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return kept if tokens is None else tokens[kept]


def _least_in_nucleus(weights: Array, top_p: float) -> float:
    """The lowest weight among the fewest tokens that have `top_p` of the total."""
    total = float(weights.sum())
    likely = weights.compress(weights >= _LIKELY)
    if likely.sum() < top_p * total:
        # All the tokens below this bound together have less than 1 - top_p.
        likely = weights.compress(weights >= (1 - top_p) * total / len(weights))
    falling = np.sort(likely)[::-1]
    last = np.searchsorted(falling.cumsum(dtype=np.float64), top_p * total)
    return float(falling[min(int(last), len(falling) - 1)])


def _draw(
    tokens: Array | None, weights: Array, vocabulary: int, random: np.random.Generator
) -> int:
    """An exponential race among groups of ids, and then another within the winning group.

    Batch-mates may move the last bits of logits. That changes a race only in a near tie, whereas
    it would move each of a cumulative distribution's many thousand boundaries.
    """
    groups = -(-vocabulary // _GROUP)
    times = random.standard_exponential(groups + _GROUP)
    if tokens is None:
        sums = np.add.reduceat(weights, np.arange(0, vocabulary, _GROUP))
    else:
        sums = np.bincount(tokens // _GROUP, weights, groups)
    first = int((sums / times[:groups]).argmax()) * _GROUP
    if tokens is None:
        members = weights[first : first + _GROUP]
        return first + int((members / times[groups:][: len(members)]).argmax())
    inside = slice(*np.searchsorted(tokens, (first, first + _GROUP)))
    speeds = weights[inside] / times[groups:][tokens[inside] - first]
    return int(tokens[inside][speeds.argmax()])
