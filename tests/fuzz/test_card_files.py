"""Spoils the files of card 0, and reads them as the plugin, the exporter, `stc` and a holder do."""

import fcntl
import json
import os
import shutil
import struct
import time
import zlib
from contextlib import ExitStack, redirect_stdout, suppress
from io import StringIO

import pytest
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, generate_latest

from deviceplugin.exporter.attribution import Attribution
from deviceplugin.exporter.collector import NodeCollector
from deviceplugin.inventory.card import Card
from npu.errors import NpuError
from npu.hardware.access import holder
from npu.hardware.faults.injection import HealthPolicy, inject, reset_card, write_policy
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from npu.hardware.spec import GIB, MIB
from npu.hardware.state.node import create_cards, find_clusters, read_cluster
from npu.hardware.state.slots import Counters, LoadAverage, Process, SlotRecord
from npu.hardware.state.usage import keep_totals
from npu.hardware.telemetry import read_cards
from npu.tools import fault
from npu.tools.smi import smi
from npu.tools.smi.csv_query import FIELDS
from tests.support.mutations import places_in

pytestmark = pytest.mark.slow

RESOURCE = "stream.com/npu-cluster"
CLUSTER = "card-0/cluster-0"
SLOT = f"{CLUSTER}/holders/slot-0"
DOCUMENTS = [f"{CLUSTER}/{name}.json" for name in ("identity", "faults", "totals")]
DOCUMENTS += ["card-0/offer.json", "policy.json"]
FOLDERS = [f"{CLUSTER}/holders", CLUSTER, "card-0"]
RUN = Counters(*range(1, 15))
# The offsets of a slot's fields, from docs/kubernetes/cards.md.
SLOT_FIELDS = [0, 4, 8, 12, 76, 140, 148, *range(156, 284, 8), 500]

_ODD = [-1, 0, 1, 2, 2**63, 2**64, 10**400, -(10**400), 5e-324, 1e308, True, "\x1b[2J\ud800\n"]
_SCALARS = st.sampled_from([*_ODD, *Kind]) | st.none() | st.integers() | st.floats() | st.text()
_VALUES = _SCALARS | st.lists(_SCALARS, max_size=3) | st.dictionaries(st.text(), _SCALARS)
_WORDS = st.binary(min_size=1, max_size=8) | st.floats().map(lambda x: struct.pack("<d", x))
_PLACE = st.integers(0, 2**16)


def edit_value(path, place, value, remove):
    document = json.loads(path.read_bytes())
    if not (places := list(places_in(document))):
        return
    container, key = places[place % len(places)]
    if remove:
        del container[key]
    else:
        container[key] = value
    path.write_text(json.dumps(document))


def edit_field(path, offset, word):
    """The checksum is repaired, so that the fields are reached."""
    body = bytearray(path.read_bytes()[:508])
    body[offset : offset + len(word)] = word
    path.write_bytes(body + zlib.crc32(body).to_bytes(4, "little"))


def splice(path, place, insert, cut):
    data = path.read_bytes()
    place %= len(data) + 1
    path.write_bytes(data[:place] + insert + (b"" if cut else data[place + len(insert) :]))


def _grow(path):
    path.touch()
    os.truncate(path, 8 * GIB)


STAND_INS = {
    "nothing": lambda path: None,
    "a folder": os.mkdir,
    "a FIFO": os.mkfifo,
    "a huge file": _grow,
    "a loop": lambda path: path.symlink_to(path.name),
    "a link to nothing": lambda path: path.symlink_to("absent"),
}


def swap(path, stand_in):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    STAND_INS[stand_in](path)


_REMOVE = st.sampled_from([False, False, False, True])
_FILE = st.sampled_from([*DOCUMENTS, SLOT])
_EDITS = st.tuples(st.just(edit_value), st.sampled_from(DOCUMENTS), _PLACE, _VALUES, _REMOVE)
_FIELDS = st.tuples(st.just(edit_field), st.just(SLOT), st.sampled_from(SLOT_FIELDS), _WORDS)
_SPLICES = st.tuples(st.just(splice), _FILE, _PLACE, st.binary(max_size=8), st.booleans())
_SWAPS = st.tuples(st.just(swap), _FILE | st.sampled_from(FOLDERS), st.sampled_from([*STAND_INS]))
# In this order, each finds the kind of file that it expects.
CHANGES = st.tuples(
    st.lists(_EDITS, max_size=3),
    st.lists(_FIELDS, max_size=3),
    st.lists(_SPLICES, max_size=1),
    st.lists(_SWAPS, max_size=1),
)


def make_node(state):
    """Both cards work, and each kind of file is there, with a fault that has passed."""
    create_cards(state, 2)
    write_policy(state, HealthPolicy())
    for card in (0, 1):
        Card(state, card, RESOURCE).maintain(())
        inject(state, Kind.HANG, card, time.time_ns() - 10**11, duration_s=5)
        cluster = read_cluster(state, ClusterId(card, 0))
        record = SlotRecord(
            Process(1, "host", "stc"), MIB, LoadAverage(0.5, time.time_ns(), 0.25), RUN
        )
        (cluster.holders_folder / "slot-0").write_bytes(record.pack())
        keep_totals(cluster)


def printed(command, **flags):
    with redirect_stdout(StringIO()) as output:
        command(**flags)
    text = output.getvalue()
    assert "\x1b" not in text
    return text.encode().decode()


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def read_as_stc():
    assert "cluster 7" in printed(smi)
    assert "Cluster 7" in printed(smi, query=True)
    assert "NPU 1: STCP920" in printed(smi, listing=True)
    assert "\n1,STCP920," in printed(smi, fields=",".join(FIELDS))
    assert "card 1" not in printed(fault.list_faults)
    json.loads(printed(fault.list_faults, as_json=True), parse_constant=refuse_constant)
    other = json.loads(printed(smi, json=True), parse_constant=refuse_constant)["cards"][-1]
    assert (other["card"], other["healthy"]) == (1, True)


def read_as_exporter(state):
    registry = CollectorRegistry()
    nobody = Attribution(frozenset(), None, False)
    registry.register(NodeCollector(state, state, state, lambda: nobody))
    page = generate_latest(registry).decode()
    assert 'stc_npu_healthy{card="1"} 1.0\n' in page
    assert f'mme_macs_total{{card="1",npc_cluster="4"}} {RUN.macs}.0\n' in page


def read_as_holder(state, cleanup):
    held = holder.held_clusters({"STC_STATE_DIR": str(state)})
    for each in held:
        cleanup.callback(each._slot.close)  # A real holder keeps its slots until it ends.
        each.health()
        each.record(RUN)
        try:
            each.reserve(MIB, "weights").release()
        except NpuError:
            assert each.id.card == 0
    assert [int(each.id) for each in held if not each.health().problem][-4:] == [4, 5, 6, 7]


def read_as_plugin(state):
    spoiled, other = (Card(state, number, RESOURCE) for number in (0, 1))
    for card in (spoiled, other):
        card.keep_totals()
        card.maintain(())
    outages = spoiled.outages(time.time_ns()).values()
    "".join([*(each.problem for each in outages), *spoiled.blockers().values()]).encode()
    assert not other.outages(time.time_ns())
    assert not other.blockers()


def change_as_operator(state):
    for change in (
        lambda: inject(state, Kind.ECC_CORRECTABLE, 0, time.time_ns()),
        lambda: inject(state, Kind.HANG, 0, time.time_ns(), duration_s=5),
        lambda: printed(fault.clear),
        lambda: reset_card(state, 0),
    ):
        with suppress(NpuError):
            change()


def outcome(state):
    first = read_cards(state, find_clusters(state), time.time_ns())[0].clusters[0]
    if int(first.id) != 0:
        return "gone"
    if first.spec is None:
        return "unusable"
    if not first.healthy:
        return "dead"
    return "works" if first.usage.counters == RUN else "works, with other counters"


def test_no_card_file_crashes_a_reader_or_hides_another_card(fuzz, tmp_path, monkeypatch):
    make_node(original := tmp_path / "original")
    monkeypatch.setenv("STC_STATE_DIR", str(state := tmp_path / "state"))
    monkeypatch.setattr(os, "fsync", lambda _: None)  # It would take most of the time.
    monkeypatch.setattr(holder._held, "_current", {})
    monkeypatch.setattr(holder._held, "_all", [])

    def case(value):
        changes, slot_is_held = value
        with ExitStack() as cleanup:
            shutil.copytree(original, state)
            cleanup.callback(shutil.rmtree, state)
            cleanup.callback(holder._held._current.clear)
            cleanup.callback(holder._held._all.clear)
            if slot_is_held:
                fcntl.flock(cleanup.enter_context((state / SLOT).open()), fcntl.LOCK_EX)
            for change, name, *arguments in (each for group in changes for each in group):
                change(state / name, *arguments)
            reached = outcome(state)
            read_as_stc()
            read_as_exporter(state)
            read_as_holder(state, cleanup)
            change_as_operator(state)
            read_as_plugin(state)
        return reached

    reached = fuzz(case, st.tuples(CHANGES, st.booleans()), quick=40)
    assert reached.keys() >= {"unusable", "dead", "works", "works, with other counters"}
