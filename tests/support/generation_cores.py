"""The generation engine's core on a tiny checkpoint, driven step by step on the test's thread."""

import os
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from npu.generation.core import GenerationCore
from npu.generation.requests import GenerationRequest, Sampling
from npu.hardware.access.holder import held_clusters
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.loading.models import open_model
from npu.runtime.programs.cache import make_program
from npu.tokenising.tokeniser import Tokeniser
from tests.support.checkpoints import VOCABULARY, write_checkpoint

CONTEXT = 1024


@cache
def tiny_model():
    with TemporaryDirectory() as folder:
        return open_model(write_checkpoint(Path(folder), max_position_embeddings=CONTEXT))


@cache
def tiny_tokeniser():
    """Its process is ended, lest other tests count it among this one's children."""
    (found := Tokeniser(tiny_model().files)).close()
    return found


@cache
def _program(variant):
    return make_program(tiny_model(), "jit", variant)


def new_core(budget=None, **settings):
    """On the card that is visible now. All such cores share one compilation and tokeniser."""
    held = held_clusters(os.environ)
    model = LoadTarget(held, threads=1).load(tiny_model(), _program, looped=True)
    model.warm()
    with patch("npu.generation.core.Tokeniser", lambda *_: tiny_tokeniser()):
        return GenerationCore(tiny_model(), model, held, budget, **settings)


def prompt(length, seed=0):
    """The shorter of two prompts of one seed is a prefix of the longer."""
    return tuple(np.random.default_rng(seed).integers(3, VOCABULARY, CONTEXT)[:length].tolist())


def request(tokens, max_tokens=8, scope=b"", **sampling):
    sampling = {"temperature": 0, "ignore_eos": True} | sampling
    return GenerationRequest(tokens, Sampling(max_tokens, **sampling), scope)


class Caller:
    """Adds a request, and keeps what is emitted for it."""

    def __init__(self, core, request):
        self.request, self.deltas, self.error = request, [], None
        self.sequence = core.add(request, self._take)

    def _take(self, emitted):
        assert not self.has_ended
        if isinstance(emitted, Exception):
            self.error = emitted
        else:
            self.deltas.append(emitted)

    @property
    def has_ended(self):
        return bool(self.error or self.finish_reason)

    @property
    def finish_reason(self):
        return self.deltas[-1].finish_reason if self.deltas else None

    @property
    def tokens(self):
        return [token for each in self.deltas for token in each.tokens]

    @property
    def text(self):
        return "".join(each.text for each in self.deltas)


def one_step(core):
    """The step that it ran, or None if nothing was due."""
    if not (due := core.due()):
        return None
    step = core.plan(due[0])
    step.run()
    core.commit(step)
    return step


def drain(core):
    steps = list(iter(lambda: one_step(core), None))
    assert not core.has_work
    assert core.statistics().used_blocks == 0
    return steps


def finished(core, request):
    caller = Caller(core, request)
    drain(core)
    assert caller.error is None
    return caller
