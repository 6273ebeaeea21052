"""Greedy decoding of optimum's exports through `session.run`, with a cache that grows.

Each decoder yields a token and its logits at every step. An end-of-text token does not stop it.
"""

import json
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer


class Prompt(NamedTuple):
    ids: np.ndarray
    empty_past: np.ndarray  # One layer's keys or values, for no tokens.
    steps: int
    start_token: int | None


def prompt(folder, text, steps):
    config = json.loads((folder / "config.json").read_text())
    heads = config.get("num_key_value_heads") or config["num_heads"]
    empty_past = np.zeros((1, heads, 0, config.get("head_dim") or config["d_kv"]), np.float32)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    return Prompt(np.int64([ids]), empty_past, steps, config.get("decoder_start_token_id"))


def decoder_only(sessions, prompt):
    step, ids = _stepper(*sessions), prompt.ids
    past, length = _empty_cache(*sessions, prompt), 0
    for _ in range(prompt.steps):
        positions = np.arange(length, length + ids.size)[None]
        length += ids.size
        feeds = {"attention_mask": np.ones((1, length), np.int64), "position_ids": positions}
        ids, logits, past = step(feeds | past | {"input_ids": ids})
        yield [ids, logits]


def encoder_decoder(sessions, prompt):
    """With a merged decoder, or with one for the first token and another for the rest."""
    encoder, *decoders = sessions
    first, later = _stepper(decoders[0]), _stepper(decoders[-1])
    mask, ids = np.ones_like(prompt.ids), np.int64([[prompt.start_token]])
    (states,) = encoder.run(None, {"input_ids": prompt.ids, "attention_mask": mask})
    feeds = {"encoder_attention_mask": mask, "encoder_hidden_states": states}
    feeds |= _empty_cache(decoders[0], prompt)
    for number in range(prompt.steps):
        feeds |= {"input_ids": ids, "use_cache_branch": np.array([number > 0])}
        ids, logits, past = (later if number else first)(feeds)
        # Only the first step computes the cross-attention's keys and values.
        feeds |= {name: x for name, x in past.items() if not number or ".decoder." in name}
        yield [ids, logits]


def _empty_cache(session, prompt):
    return {x.name: prompt.empty_past for x in session.get_inputs() if x.name.startswith("past_")}


def _stepper(session):
    """From feeds, of which it takes those that it needs, to a token, its logits and the cache."""
    inputs = [x.name for x in session.get_inputs()]
    pasts = [x.name.replace("present", "past_key_values") for x in session.get_outputs()[1:]]

    def step(feeds):
        logits, *presents = session.run(None, {name: feeds[name] for name in inputs})
        last = logits[:, -1].copy()
        return last.argmax(1, keepdims=True), last, dict(zip(pasts, presents, strict=True))

    return step
