"""Greedy decoding with a key-value cache, on any session."""

import numpy as np


def generate(session, prompt, count):
    tokens, feeds = [], prompt
    for _ in range(count):
        logits, present = session.run(None, feeds)
        tokens.append(int(logits[0, -1].argmax()))
        feeds = {"input_ids": np.array([tokens[-1:]]), "past": present}
    return tokens
