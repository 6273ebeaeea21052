"""A peer's events are relayed whole, wherever the network cuts them."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.json import encode

from serving.api.http.response import event
from serving.errors import Outcome, RelayedError
from serving.peers.links import _relay_events, refusal_event

TEXTS = st.lists(st.sampled_from(["a", "é", "\n\n", "\nstc-outcome: ok {}\n\n"]), max_size=4)


@given(TEXTS, st.sets(st.integers(1, 200), max_size=40))
def test_only_whole_events_are_relayed_and_a_late_refusal_is_raised(texts, cuts):
    events = b"".join(event(encode(each)) for each in texts)
    sent = events + refusal_event(Outcome.DEVICE_ERROR, b'{"error": "it broke", "code": "c"}')
    chunks = (sent[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None]))
    relayed = []

    async def readany():
        return next(chunks, b"")

    async def relay(part):
        relayed.append(part)

    with pytest.raises(RelayedError, match="it broke") as caught:
        asyncio.run(_relay_events(SimpleNamespace(readany=readany), SimpleNamespace(relay=relay)))
    assert (caught.value.outcome, caught.value.code) == (Outcome.DEVICE_ERROR, "c")
    assert b"".join(relayed) == events
    assert all(each.endswith(b"\n\n") for each in relayed)
