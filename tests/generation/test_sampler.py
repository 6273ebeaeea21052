"""Sampling, against its definitions and against transformers' logits processors."""

import json
import math
import warnings

import numpy as np
import pytest
from scipy.stats import chisquare

from npu.errors import ModelError
from npu.generation.requests import Sampling
from npu.generation.sampler import Sampler, logprobs_of
from npu.generation.settings import SettingError, check_sampling, model_defaults

PROMPT, EOS_IDS = (3, 5, 5, 70, 200), [2, 9]


def random_logits(size, spread=3.0, seed=0):
    return (np.random.default_rng(seed).standard_normal(size) * spread).astype(np.float32)


def sampler(**settings):
    return Sampler(Sampling(**settings), PROMPT, EOS_IDS)


def random_settings(random):
    choices = {
        "temperature": [0.1, 0.7, 1, 2],
        "top_k": [0, 1, 5, 50, 256, 300, 10**6],
        "top_p": [1, 1, 0.99, 0.9, 0.3, 0],
        "min_p": [0, 0, 0.05, 1],
    }
    return {name: each[random.integers(len(each))] for name, each in choices.items()}


def distribution(chooser, logits):
    """The probabilities with which it would choose each token."""
    scores = chooser._adjusted(logits)
    tokens, weights = chooser._weights(scores, scores.max())
    whole = np.zeros(len(scores))
    whole[slice(None) if tokens is None else tokens] = weights
    return whole / whole.sum()


def by_definition(logits, temperature, top_k, top_p, min_p):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    falling = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    before = np.cumsum(falling) - falling
    is_kept = ((before < top_p * falling.sum()) | (before == 0) | (top_p == 1)) & (falling >= min_p)
    whole = np.zeros(len(logits))
    whole[order[is_kept]] = falling[is_kept]
    return whole / whole.sum()


@pytest.mark.parametrize("size", [320, 4097, 50_257])
def test_the_distribution_is_that_of_a_full_sort(size):
    random = np.random.default_rng(size)
    for seed in range(60):
        settings = random_settings(random)
        logits = random_logits(size, random.choice([1, 3, 30]), seed)
        logits[-1] += random.choice([0, 10])
        expected = by_definition(logits, **settings)
        # Rounding may move the nucleus's edge by one of its least likely tokens.
        found = distribution(sampler(**settings), logits)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, err_msg=str(settings))


@pytest.mark.slow
def test_the_distribution_is_that_of_transformers_processors():
    import torch
    from transformers import GenerationConfig, GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=5000))
    random = np.random.default_rng(0)
    for seed in range(100):
        settings = random_settings(random) | {"repetition_penalty": random.choice([1, 0.8, 1.5])}
        settings |= {name: float(x) for name, x in settings.items() if name != "top_k"}
        ours = sampler(**settings, logit_bias={5: 4, 11: -3}, min_tokens=2, seed=seed)
        biases = [[[5], 4.0], [[11], -3.0]]
        config = GenerationConfig(
            do_sample=True, sequence_bias=biases, min_new_tokens=2, eos_token_id=EOS_IDS, **settings
        )
        model._prepare_special_tokens(config, device="cpu")
        theirs, tokens = model._get_logits_processor(config, len(PROMPT), device="cpu"), [*PROMPT]
        for step in range(4):
            logits = random_logits(5000, seed=4 * seed + step)
            logits[[*tokens, *EOS_IDS]] += 8
            expected = theirs(torch.tensor([tokens]), torch.tensor(logits[None])).softmax(-1)[0]
            np.testing.assert_allclose(distribution(ours, logits), expected, rtol=1e-3, atol=1e-5)
            tokens.append(ours.choose(logits))


@pytest.mark.parametrize("settings", [{}, {"top_k": 40}, {"top_p": 0.8, "temperature": 1.5}])
def test_draws_follow_the_distribution(settings):
    logits, chooser, count = random_logits(700, 1.5), sampler(seed=0, **settings), 6000
    expected = distribution(chooser, logits) * count
    seen = np.bincount([chooser.choose(logits) for _ in range(count)], minlength=700)
    assert not seen[expected == 0].any()
    is_common = expected >= 5
    bins = [[*each[is_common], each[~is_common].sum() + 1e-9] for each in (seen, expected)]
    assert chisquare(*bins).pvalue > 0.001


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.95}])
def test_a_seed_gives_the_same_tokens_when_the_last_bits_of_the_logits_move(settings):
    def tokens(seed, noise):
        chooser, logits = sampler(seed=seed, **settings), random_logits(50_000, 2)
        return [chooser.choose(logits + random_logits(50_000, noise, n % 3)) for n in range(60)]

    assert tokens(-1, 0) == tokens(-1, 1e-4) != tokens(1, 0)
    assert tokens(None, 0) != tokens(None, 0)


def test_penalties_count_generated_tokens_as_openai_defines():
    logits = np.zeros(320, np.float32)
    logits[[5, 7, 8]] = 3, 2.2, 1.9
    chooser = sampler(temperature=0, presence_penalty=0.5, frequency_penalty=0.25)
    assert [chooser.choose(logits) for _ in range(8)] == [5, 5, 7, 5, 8, 5, 5, 7]
    assert logits[5] == 3


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-5, 1, 100])
def test_extreme_logits_give_a_possible_token_or_a_clear_error(temperature):
    logits = np.full(5000, -np.inf, np.float32)
    logits[[4000, 4999]] = 3e38, -3e38
    with warnings.catch_warnings(action="error"):
        for settings in ({}, {"top_k": 9}, {"top_p": 0.5}, {"top_k": 4000, "min_p": 0.1}):
            assert sampler(temperature=temperature, **settings).choose(logits) == 4000
        assert logprobs_of(logits, 4000, 1) == (4000, 0, ((4000, 0),))
    for spoilt in (np.nan, np.inf):
        logits[4500] = spoilt
        with pytest.raises(ModelError, match="NaN or infinite"):
            sampler(temperature=temperature).choose(logits)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [-1, 1.5, True, "9"],
        "min_tokens": [-1, None, 17],
        "temperature": [-0.1, math.nan, math.inf, 10**400],
        "top_p": [-1, 1.01, math.nan],
        "top_k": [-2, 0.5],
        "min_p": [2],
        "repetition_penalty": [0, math.inf],
        "presence_penalty": [2.5, None],
        "frequency_penalty": [-3],
        "logit_bias": [[1], {320: 1}, {-1: 1}, {"1": 1}, {1: 101}, {1: math.nan}],
        "seed": [2**64, 0.5],
        "stop": ["text", ("",), ("x" * 257,), ("x",) * 17, (1,), ("\ud800",)],
        "ignore_eos": ["no"],
        "logprobs": [21, -1, True],
        "prompt_logprobs": [21],
    }.items(),
)
def test_a_setting_out_of_range_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(SettingError, match=name) as refusal:
            check_sampling(Sampling(**{"max_tokens": 16, name: value}), 320)
        assert refusal.value.name == name


@pytest.mark.parametrize(("do_sample", "temperature"), [(False, 0), (True, 0.7), (None, 0.7)])
def test_a_model_that_asks_not_to_be_sampled_is_greedy_by_default(do_sample, temperature):
    config = json.dumps({"do_sample": do_sample, "temperature": 0.7}).encode()
    assert model_defaults({"generation_config.json": config}) == {"temperature": temperature}


def test_a_bad_default_in_the_models_files_is_the_models_error():
    with pytest.raises(ModelError, match=r"generation_config\.json, top_p must be"):
        model_defaults({"generation_config.json": json.dumps({"top_p": 7}).encode()})
