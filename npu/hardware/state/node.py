"""The cards of a node, as folders:

STC_STATE_DIR/card-1/cluster-6/     self-contained, so that it can be mounted alone
    identity.json                   written by the node side
    faults.json                     written by the node side
    totals.json                     written by the node side
    holders/slot-0 ...              written by the processes that hold the cluster
STC_STATE_DIR/card-1/holders-6      if present, a link to the folder that pods get as `holders`
"""

import re
import stat
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from npu.errors import DeviceError
from npu.hardware.ids import ClusterId
from npu.hardware.spec import STCP920, CardSpec
from npu.hardware.spec_ranges import NODE_RANGES, field_problem
from npu.hardware.state.slots import read_slots
from npu.hardware.state.statefile import read_document, refuse_newer, write_document

# Where a node keeps its cards unless told otherwise, and where a pod always finds its own.
NODE_STATE_DIR = Path("/var/lib/stream-npu")
HOLDERS_FOLDER = "holders"
HOLDERS_MODE = 0o777  # Not sticky: Linux may then refuse to reopen another user's slot.

_IDENTITY_FILE = "identity.json"
_SPEC_DEFAULTS = asdict(STCP920)


@dataclass(frozen=True)
class Cluster:
    """An NPC cluster whose folder has been validated."""

    id: ClusterId
    spec: CardSpec
    folder: Path

    @property
    def state_dir(self) -> Path:
        return self.folder.parents[1]

    @cached_property
    def holders_folder(self) -> Path:
        return find_holders(self.folder)


def find_holders(folder: Path) -> Path:
    """Where a cluster's slots are. A pod sees no link: its target is mounted as `holders`."""
    try:
        return folder.parent / holders_link(folder).readlink()
    except OSError:
        return folder / HOLDERS_FOLDER


def holders_link(folder: Path) -> Path:
    """The link beside a cluster's folder, if its slots are kept elsewhere."""
    return folder.with_name(folder.name.replace("cluster", HOLDERS_FOLDER))


def cluster_folder(state_dir: Path, cluster_id: ClusterId) -> Path:
    return state_dir / f"card-{cluster_id.card}/cluster-{int(cluster_id)}"


def card_clusters(card: int, spec: CardSpec = STCP920) -> list[ClusterId]:
    return [ClusterId(card, index) for index in range(spec.clusters)]


def find_clusters(state_dir: Path) -> list[ClusterId]:
    """The clusters that have a folder, whether or not it is valid."""
    found = []
    for folder in state_dir.glob("card-*/cluster-*"):
        if match := re.fullmatch("cluster-([0-9]+)", folder.name):
            cluster_id = ClusterId.from_number(int(match[1]))
            if folder == cluster_folder(state_dir, cluster_id):
                found.append(cluster_id)
    return sorted(found)


def read_cluster(state_dir: Path, cluster_id: ClusterId) -> Cluster:
    """Raises DeviceError, which says what is wrong, if the cluster cannot be used."""
    folder = cluster_folder(state_dir, cluster_id)
    cluster = Cluster(cluster_id, _read_spec(folder, cluster_id), folder)
    try:
        mode = cluster.holders_folder.stat().st_mode
    except OSError as error:
        raise DeviceError(f"cannot use {cluster.holders_folder}: {error.strerror}") from error
    if not stat.S_ISDIR(mode) or mode & HOLDERS_MODE != HOLDERS_MODE:
        raise DeviceError(f"{cluster.holders_folder} is not a folder that every user can write")
    return cluster


def create_cards(state_dir: Path, count: int, spec: CardSpec = STCP920) -> None:
    """Make cards 0 to `count` - 1, as `create_card` does."""
    for card in range(count):
        create_card(state_dir, card, spec)


def create_card(state_dir: Path, card: int, spec: CardSpec = STCP920) -> None:
    """Create a card, or repair it in place: an existing folder may be mounted in a running pod."""
    _parse_spec(asdict(spec), f"the description of card {card}")
    for cluster_id in card_clusters(card):
        refuse_newer(cluster_folder(state_dir, cluster_id) / _IDENTITY_FILE)
    for cluster_id in card_clusters(card, spec):
        folder = cluster_folder(state_dir, cluster_id)
        _make_folder(folder.parent, 0o755)
        _make_folder(folder, 0o755)
        _make_folder(folder / HOLDERS_FOLDER, HOLDERS_MODE)
        if _needs_identity(Cluster(cluster_id, spec, folder)):
            identity = {"cluster": int(cluster_id), "spec": asdict(spec)}
            write_document(folder / _IDENTITY_FILE, identity)


def _make_folder(folder: Path, mode: int) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(mode)
    except OSError as error:
        raise DeviceError(f"cannot make {folder}: {error.strerror}") from error


def _needs_identity(wanted: Cluster) -> bool:
    try:
        if _read_spec(wanted.folder, wanted.id) == wanted.spec:
            return False
    except DeviceError:
        return True
    if any(slot.held for slot in read_slots(wanted.holders_folder)):
        raise DeviceError(
            f"cannot change the description of {wanted.id} while it is held; "
            "end the processes that `stc smi` lists"
        )
    return True


def _read_spec(folder: Path, cluster_id: ClusterId) -> CardSpec:
    path = folder / _IDENTITY_FILE
    identity = read_document(path)
    if identity.get("cluster") != int(cluster_id):
        raise DeviceError(f"{path} does not describe {cluster_id}")
    return _parse_spec(identity.get("spec"), str(path))


def _parse_spec(stored: object, where: str) -> CardSpec:
    """A missing field takes its default, so that fields can be added within a format version."""
    if not isinstance(stored, dict):
        raise DeviceError(f'{where}: "spec" must be an object')
    values = {name: stored.get(name, default) for name, default in _SPEC_DEFAULTS.items()}
    for name, value in values.items():
        if problem := field_problem(name, value, NODE_RANGES):
            raise DeviceError(f"{where}: {problem}")
    return CardSpec(**values)
