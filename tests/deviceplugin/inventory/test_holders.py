"""What a pod does to its holders' folder reaches neither the node's disk nor the next pod."""

import fcntl
import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from deviceplugin.inventory import holders, sweep
from deviceplugin.inventory.holders import MAX_DISCARDED, HoldersFolder, prepare_holders_dir
from npu.errors import DeviceError, NpuError
from npu.hardware.ids import ClusterId
from npu.hardware.spec import MIB
from npu.hardware.state.slots import (
    SLOT_NAMES,
    Counters,
    Process,
    SlotRecord,
    claim_slot,
    exclusive,
    read_slots,
)
from tests.support.cards import ONE_RUN, first_cluster, make_cards, usage
from tests.support.users import acting_as, without_capabilities

FIRST = ClusterId(0, 0)
TENANT, NEXT_TENANT = 12345, 23456
RECORD = SlotRecord(Process(7, "secret-pod", "secret.py"), counters=Counters(**ONE_RUN))


class Node:
    """One card, whose plugin is root without capabilities, as in the chart."""

    def __init__(self, root):
        self.state_dir, self.holders_dir = root / "state", root / "memory"
        self.inner = self.state_dir / "card-0/cluster-0/holders"
        make_cards(self.state_dir)
        prepare_holders_dir(self.holders_dir)

    def start_plugin(self, is_shared=False, in_memory=True, may_be_allocated=False):
        holders_dir = self.holders_dir if in_memory else None
        self.folder = HoldersFolder(self.state_dir, FIRST, holders_dir, is_shared)
        self.maintain(may_be_allocated)

    def maintain(self, may_be_allocated=True):
        without_capabilities(self.folder.maintain, may_be_allocated)
        return self.folder.problem

    def hand_over(self):
        without_capabilities(self.folder.hand_over)

    @contextmanager
    def tenant(self, uid=TENANT):
        with acting_as(uid):
            yield self.folder.path

    def assert_is_as_new(self):
        path = first_cluster(self.state_dir).holders_folder
        assert path == self.folder.path
        assert (list(path.iterdir()), os.listxattr(path)) == ([], [])
        assert (path.stat().st_uid, path.stat().st_mode & 0o7777) == (0, 0o777)
        assert self.folder.problem is None
        with self.tenant(NEXT_TENANT):
            claim_slot(path).close()


@pytest.fixture
def node(monkeypatch):
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")
    monkeypatch.setattr(holders, "LISTING_LAG_S", 0)
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        Path(root).chmod(0o755)
        node = Node(Path(root))
        node.start_plugin()
        yield node


def folders_as_slots(folder):
    for name in SLOT_NAMES:
        (folder / name).mkdir()


def private_slots(folder):
    for name in SLOT_NAMES:
        (folder / name).touch(0o000)


def slots_of_a_newer_release(folder):
    for name in SLOT_NAMES:
        (folder / name).write_bytes(b"STCH\xff\0\0\0")


def odd_files(folder):
    (folder / "big").write_bytes(bytes(MIB))
    (folder / os.fsdecode(b"\xff\n")).touch()
    os.mkfifo(folder / "slot-0")
    os.link(folder / "big", folder / "slot-1")


def attributes(folder):
    (folder / "slot-0").write_bytes(RECORD.pack())
    for path in (folder, folder / "slot-0"):
        os.setxattr(path, "user.note", b"for the next pod")


def private_folder(folder):
    (folder / "slot-0/inner").mkdir(parents=True)
    (folder / "slot-0/inner/note").touch()
    (folder / "slot-0/inner").chmod(0o000)
    (folder / "slot-0").chmod(0o000)


def deep_folders(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    for _ in range(1200):  # Beyond Python's recursion, and the usual limit of descriptors.
        os.mkdir("d", dir_fd=descriptor)
        inner = os.open("d", os.O_RDONLY, dir_fd=descriptor)
        os.close(descriptor)
        descriptor = inner
    os.close(descriptor)


@pytest.mark.parametrize(
    ("uid", "spoil"),
    [
        (TENANT, folders_as_slots),
        (TENANT, private_slots),
        (TENANT, slots_of_a_newer_release),
        (TENANT, odd_files),
        (TENANT, attributes),
        (0, private_folder),
        (0, deep_folders),
        (0, lambda folder: folder.chmod(0o000)),
        (0, lambda folder: folder.chmod(0o3777)),
    ],
)
def test_a_sweep_clears_the_folder_that_running_pods_have(node, uid, spoil):
    with node.tenant(uid) as folder:
        inode = folder.stat().st_ino
        spoil(folder)
    node.maintain()
    node.assert_is_as_new()
    assert folder.stat().st_ino == inode


def test_a_sweep_follows_no_link(node):
    precious = node.state_dir / "precious"
    precious.mkdir(0o700)
    (precious / "file").write_bytes(bytes(MIB))
    with node.tenant(0) as folder:
        (folder / "nested").mkdir()
        for name in ("link", "slot-0", "nested/link"):
            (folder / name).symlink_to(precious)
        (folder / "slot-1").symlink_to(precious / "file")
    node.maintain()
    node.assert_is_as_new()
    assert (precious.stat().st_mode & 0o777, (precious / "file").stat().st_size) == (0o700, MIB)


def test_a_held_slot_is_cut_to_size_and_otherwise_left_alone(node):
    with node.tenant() as folder:
        slot = claim_slot(folder)
        slot.write(RECORD)
        os.link(folder / slot.name, folder / "second-name")
        with (folder / slot.name).open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, 8 * MIB)
    node.maintain()
    assert (folder / slot.name).stat().st_blocks * 512 <= 64 * 1024
    assert [each.process for each in usage(node.state_dir).holders] == [RECORD.process]
    slot.close()


@pytest.mark.parametrize("can_keep_totals", [True, False])
def test_of_a_free_slot_only_the_counters_remain(node, can_keep_totals):
    if not can_keep_totals:
        (node.inner.parent / "totals.json").mkdir()
    with node.tenant() as folder:
        slot = claim_slot(folder)
        slot.write(RECORD._replace(spare=b"secret"))
        slot.close()
    node.hand_over()
    assert not any(b"secret" in path.read_bytes() for path in folder.iterdir())
    assert usage(node.state_dir).counters == RECORD.counters


def give_away(folder):
    os.chown(folder, TENANT, TENANT)
    folder.chmod(0o700)


def many_files(folder):
    for number in range(300):
        (folder / str(number)).touch()


@pytest.mark.parametrize(
    ("uid", "spoil"), [(TENANT, private_folder), (0, give_away), (TENANT, many_files)]
)
def test_the_next_pod_gets_a_new_folder_if_the_old_cannot_be_cleared(node, monkeypatch, uid, spoil):
    monkeypatch.setattr(sweep, "MAX_REMOVALS", 100)
    with node.tenant(uid) as folder:
        inode = folder.stat().st_ino
        spoil(folder)
    assert node.maintain() is None
    assert folder.stat().st_ino == inode
    node.hand_over()
    node.assert_is_as_new()


def test_a_shared_card_takes_no_new_pod_until_its_folder_can_be_replaced(node, monkeypatch):
    node.start_plugin(is_shared=True)
    node.hand_over()
    with node.tenant() as folder:
        private_folder(folder)
        (folder / "slot-1").write_bytes(RECORD.pack())
        (folder / "slot-1").chmod(0o666)
    with pytest.raises(DeviceError, match=r"Permission denied.*once the card's pods have ended"):
        node.hand_over()
    assert node.maintain()
    with monkeypatch.context() as patch:
        patch.setattr(holders, "LISTING_LAG_S", 3600)
        assert node.maintain(may_be_allocated=False)  # The kubelet may not list the pod yet.
    node.maintain(may_be_allocated=False)
    node.assert_is_as_new()
    assert usage(node.state_dir).counters == RECORD.counters


def test_only_a_few_folders_are_set_aside_before_the_device_is_withheld(node):
    for _ in range(MAX_DISCARDED + 1):
        node.hand_over()
        with node.tenant() as folder:
            private_folder(folder)
    node.start_plugin()
    with pytest.raises(DeviceError, match=f"remove {node.holders_dir}/discarded-0-. on the node"):
        node.hand_over()
    for each in node.holders_dir.glob("discarded-0-*"):
        shutil.rmtree(each)
    node.maintain(may_be_allocated=False)
    node.assert_is_as_new()


def lock_folder(folder, stack):
    stack.enter_context(exclusive(folder))


def hold_every_slot(folder, stack):
    for name in SLOT_NAMES:
        fcntl.flock(stack.enter_context((folder / name).open("w")), fcntl.LOCK_EX)
        (folder / name).chmod(0o666)


@pytest.mark.parametrize(
    ("obstruct", "reason"), [(lock_folder, "locked"), (hold_every_slot, "256")]
)
def test_a_folder_that_admits_no_process_for_long_is_a_problem(node, monkeypatch, obstruct, reason):
    with ExitStack() as stack:
        with node.tenant() as folder:
            obstruct(folder, stack)
        monkeypatch.setattr(holders, "LOCK_TIMEOUT_S", 3600)
        assert node.maintain() is None
        monkeypatch.setattr(holders, "LOCK_TIMEOUT_S", 0)
        assert reason in node.maintain()
    node.maintain()
    node.assert_is_as_new()


def test_the_folder_moves_with_its_counters_only_while_nobody_has_it(node):
    node.start_plugin(in_memory=False)
    slot = claim_slot(node.inner)
    slot.write(RECORD)
    node.start_plugin()
    assert node.folder.path == node.inner
    slot.close()
    node.maintain(may_be_allocated=True)
    assert node.folder.path == node.inner
    node.maintain(may_be_allocated=False)
    assert node.folder.path == node.holders_dir / "cluster-0"
    assert usage(node.state_dir).counters == RECORD.counters
    assert not any(node.inner.iterdir())
    node.assert_is_as_new()


def test_leftovers_on_the_disk_are_moved_out_of_the_next_pods_sight(node):
    node.start_plugin(in_memory=False)
    with node.tenant() as folder:
        private_folder(folder)
    node.start_plugin()
    node.assert_is_as_new()
    assert {path.name for path in node.inner.parent.rglob("*")} == {"identity.json", "holders"}


def test_the_pods_of_a_rolled_back_plugin_are_found_again(node):
    slot = claim_slot(node.inner)
    node.start_plugin()
    assert [each.held for each in read_slots(first_cluster(node.state_dir).holders_folder)] == [
        True
    ]
    slot.close()


def test_counters_outlive_a_reboot(node):
    slot = claim_slot(node.folder.path)
    slot.write(RECORD)
    node.folder.keep_totals()
    slot.close()
    shutil.rmtree(node.holders_dir)
    prepare_holders_dir(node.holders_dir)
    node.start_plugin(may_be_allocated=True)
    assert usage(node.state_dir).counters == RECORD.counters
    node.assert_is_as_new()


@pytest.mark.parametrize(
    "plant",
    [
        lambda path: path.symlink_to(path.parent),
        lambda path: (path.mkdir(), path.chmod(0o777)),
        lambda path: (path.mkdir(), os.chown(path, TENANT, TENANT)),
        Path.touch,
    ],
)
def test_a_holders_dir_that_someone_else_made_is_refused(node, plant):
    plant(node.state_dir / "planted")
    with pytest.raises(NpuError, match=r"^--holders-dir: .*planted"):
        prepare_holders_dir(node.state_dir / "planted")
