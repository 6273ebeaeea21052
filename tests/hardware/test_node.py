import json
import os
import shutil
from dataclasses import replace

import pytest

from npu.errors import DeviceError
from npu.hardware.access.holder import held_clusters
from npu.hardware.ids import ClusterId
from npu.hardware.spec import KIB, STCP920
from npu.hardware.state.node import create_cards, find_clusters
from tests.support.cards import SMALL_CARD, first_cluster, make_cards, run_python

IDENTITY = "card-0/cluster-0/identity.json"


def inodes(folder):
    return {path: path.stat().st_ino for path in folder.rglob("*")}


def test_a_cluster_is_numbered_four_times_its_card_plus_its_index():
    assert int(ClusterId(card=1, index=2)) == 6
    assert str(ClusterId.from_number(6)) == "cluster 6 of card 1"


def test_clusters_are_found_in_numeric_order_and_stray_folders_are_not(tmp_path):
    create_cards(tmp_path, 11)
    for stray in ("card-0/cluster-99", "card-0/cluster-00", "card-x/cluster-y"):
        (tmp_path / stray).mkdir(parents=True)
    assert [int(found) for found in find_clusters(tmp_path)] == list(range(44))


def test_a_card_keeps_its_description(tmp_path):
    spec = replace(STCP920, clusters=1, l1_data_bytes=64 * KIB)
    create_cards(tmp_path, 1, spec)
    assert [held.spec for held in held_clusters({"STC_STATE_DIR": str(tmp_path)})] == [spec]


def test_making_cards_again_replaces_nothing(tmp_path, environ):
    held_clusters(environ)
    before = inodes(tmp_path)
    make_cards(tmp_path)
    assert inodes(tmp_path) == before


def test_making_cards_again_mends_them_in_place(tmp_path, environ):
    folder = first_cluster(tmp_path).folder
    inode = folder.stat().st_ino
    (tmp_path / IDENTITY).write_text("rubbish")
    (folder / "holders").chmod(0o700)
    make_cards(tmp_path)
    assert first_cluster(tmp_path).spec == SMALL_CARD
    assert folder.stat().st_ino == inode


def test_a_description_changes_only_while_the_card_is_idle(tmp_path, environ):
    create_cards(tmp_path, 1, STCP920)
    assert held_clusters(environ)[0].spec == STCP920
    with pytest.raises(DeviceError, match="cluster 0 of card 0 while it is held"):
        create_cards(tmp_path, 1, SMALL_CARD)


@pytest.mark.parametrize(("field", "value"), [("clusters", 5), ("ddr_bytes", 0), ("product", 1)])
def test_an_impossible_description_is_refused_by_field(tmp_path, field, value):
    with pytest.raises(DeviceError, match=f'"{field}" must be'):
        create_cards(tmp_path, 1, replace(STCP920, **{field: value}))
    assert not list(tmp_path.iterdir())


def test_a_description_from_another_release_is_understood(tmp_path, environ):
    identity = {"version": 1, "cluster": 0, "new": 1, "spec": {"ddr_bytes": 5, "newer": 2}}
    (tmp_path / IDENTITY).write_text(json.dumps(identity))
    assert first_cluster(tmp_path).spec == replace(STCP920, ddr_bytes=5)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "not valid JSON"),
        (b"\xff\x00\xfe", "not valid JSON"),
        (b"[" * 1_000_000, "not valid JSON"),
        (b"[]", "not in version 1"),
        (b'{"version": "1"}', "not in version 1"),
        (b'{"version": 1, "cluster": 3, "spec": {}}', "does not describe cluster 0"),
        (b'{"version": 1, "cluster": 0}', '"spec" must be an object'),
        (b'{"version": 1, "cluster": 0, "spec": {"llb_bytes": "8"}}', '"llb_bytes" must be'),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_broken_identity_is_explained(tmp_path, environ, contents, message):
    (tmp_path / IDENTITY).write_bytes(contents)
    with pytest.raises(DeviceError, match=message):
        first_cluster(tmp_path)


def test_a_fifo_in_place_of_an_identity_blocks_nobody(tmp_path, environ):
    (tmp_path / IDENTITY).unlink()
    os.mkfifo(tmp_path / IDENTITY)
    with pytest.raises(DeviceError, match="Not a plain file"):
        first_cluster(tmp_path)


def test_one_clusters_folder_is_enough_to_use_it(tmp_path):
    make_cards(tmp_path / "node", 2)
    shutil.copytree(tmp_path / "node/card-1/cluster-6", tmp_path / "pod/card-1/cluster-6")
    (held,) = held_clusters({"STC_STATE_DIR": str(tmp_path / "pod")})
    assert (held.id, held.spec) == (ClusterId(1, 2), SMALL_CARD)


def test_the_hardware_loads_no_heavy_package():
    loaded = run_python({}, "print(*sys.modules)").split()
    assert not {"numpy", "onnx", "llvmlite", "grpc", "pydantic"} & set(loaded)
