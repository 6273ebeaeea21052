"""The claims that are prepared on this node. They are kept on disk, to outlast the driver:

STC_STATE_DIR/dra/claims/UID.json    a claim's name and devices
STC_STATE_DIR/dra/reservation.json   the cards that the daemon was last given
"""

import asyncio
import logging
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from deviceplugin.dra.cdi import CdiFiles
from deviceplugin.inventory.device_ids import npc_clusters_of
from deviceplugin.inventory.devices import Inventory
from deviceplugin.resources import Mode
from npu.errors import DeviceError, InputError, NpuError, StorageError, quoted
from npu.hardware.ids import ClusterId
from npu.hardware.state.statefile import read_document, write_document

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClaimedDevice:
    id: str
    request: str
    admin_access: bool = False  # It is for monitoring, and so may be another claim's too.

    @property
    def npc_clusters(self) -> tuple[ClusterId, ...]:
        return npc_clusters_of(self.id) or ()


@dataclass(frozen=True)
class Claim:
    """This driver's part of a ResourceClaim. One that `reserves` its cards is the daemon's."""

    uid: str
    namespace: str
    name: str
    devices: tuple[ClaimedDevice, ...]
    reserves: bool = False

    def __str__(self) -> str:
        return f"claim {self.namespace}/{self.name}"

    @property
    def held(self) -> list[ClaimedDevice]:
        return [device for device in self.devices if not device.admin_access]

    @property
    def npc_clusters(self) -> set[ClusterId]:
        """Those that no other claim may have."""
        return {each for device in self.held for each in device.npc_clusters}


class PreparedClaims:
    """`by_uid` is replaced and never changed, so a reader needs no lock."""

    def __init__(self, inventory: Inventory, cdi: CdiFiles, on_change: Callable[[], None]) -> None:
        self._inventory, self._cdi, self._on_change = inventory, cdi, on_change
        self._folder = inventory.state_dir / "dra"
        self._records = self._folder / "claims"
        self._reservation = self._folder / "reservation.json"
        self._lock = asyncio.Lock()
        self.by_uid = {claim.uid: claim for claim in _read_claims(self._records)}
        self.last_reserved = _read_reservation(self._reservation)

    async def prepare(self, claim: Claim) -> None:
        """Idempotent. Raises NpuError if the claim cannot have its devices."""
        async with self._lock:
            known = self.by_uid.get(claim.uid)
            self._check_ownership(claim)
            if claim != known:
                self._check_free(claim)
                running = known.npc_clusters if known else set()
                await self._inventory.hand_over(claim.npc_clusters - running)
                await asyncio.to_thread(self._record, claim)
                self.by_uid = self.by_uid | {claim.uid: claim}
                self._on_change()
                logger.info("prepared %s for %s", _listed(claim.devices), claim)
            await asyncio.to_thread(self._describe, claim)

    async def unprepare(self, uid: str) -> None:
        """Idempotent, and needs no API server: by now the claim may be deleted."""
        async with self._lock:
            record = self._record_path(uid)
            await asyncio.to_thread(self._cdi.remove, uid)
            try:
                record.unlink(missing_ok=True)
            except OSError as error:
                raise StorageError(f"cannot remove {record}: {error.strerror}") from error
            if claim := self.by_uid.get(uid):
                self.by_uid = {key: each for key, each in self.by_uid.items() if key != uid}
                self._on_change()
                logger.info("unprepared %s of %s", _listed(claim.devices), claim)
                # What cannot be removed now stops the next claim, and must not keep this pod.
                with suppress(DeviceError):
                    await self._inventory.hand_over(
                        claim.npc_clusters & self._npc_clusters(Mode.DRA)
                    )

    async def restore_cdi_files(self) -> None:
        """A restarted container needs its file, and the kubelet does not prepare a claim again."""
        async with self._lock:
            if not self.by_uid:
                return
            present = self._npc_clusters(*Mode)  # The node may have fewer cards by now.
            for claim in self.by_uid.values():
                is_here = all(present.issuperset(each.npc_clusters) for each in claim.devices)
                if is_here and await asyncio.to_thread(self._describe, claim):
                    logger.warning("restored the CDI file of %s", claim)

    def remove_files_if_unused(self) -> None:
        if not self.by_uid:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _npc_clusters(self, *modes: Mode) -> set[ClusterId]:
        devices = (device for device in self._inventory.devices if device.mode in modes)
        return {each for device in devices for each in device.npc_clusters}

    def _check_ownership(self, claim: Claim) -> None:
        ours = {device.id for device in self._inventory.devices if device.mode is Mode.DRA}
        if others := [device for device in claim.devices if device.id not in ours]:
            raise DeviceError(
                f"{others[0].id} is not on a card with `mode: dra` on this node; "
                "delete the pod, so that its claim is allocated again"
            )

    def _check_free(self, claim: Claim) -> None:
        wanted = {device.id for device in claim.devices}
        for device in self._inventory.devices:
            # A dead device is given: its pod can then be told and evicted, or tolerates the fault.
            if device.id in wanted and device.problem and not device.is_dead:
                raise DeviceError(f"{device.id} is not free yet: {device.problem}")
        # The scheduler frees the claim of a pod that was deleted by force while it still runs.
        for other in self.by_uid.values():
            overlap = [d for d in other.held if claim.npc_clusters.intersection(d.npc_clusters)]
            if overlap and other.uid != claim.uid:
                # The message goes to the pod's Events, so it does not name another's claim.
                logger.warning("%s must wait for %s", claim, other)
                raise DeviceError(
                    f"another claim still holds {_listed(overlap)}; this pod starts when that "
                    "claim's pod has ended"
                )

    def _record(self, claim: Claim) -> None:
        with suppress(OSError):  # The write then says what is wrong.
            self._records.mkdir(parents=True, exist_ok=True)
        if claim.reserves:
            cards = sorted({each.card for each in claim.npc_clusters})
            write_document(self._reservation, {"cards": cards})
            self.last_reserved = cards
        write_document(self._record_path(claim.uid), asdict(claim))

    def _describe(self, claim: Claim) -> bool:
        mounts = {each.id: self._inventory.mounts(each.npc_clusters) for each in claim.devices}
        return self._cdi.write(claim.uid, mounts)

    def _record_path(self, uid: str) -> Path:
        if not re.fullmatch("[0-9A-Za-z][-0-9A-Za-z]{0,63}", uid):
            raise InputError(f"{quoted(uid)} is not the UID of a claim")
        return self._records / f"{uid}.json"


def _listed(devices: Iterable[ClaimedDevice]) -> str:
    return ", ".join(device.id for device in devices)


def _read_claims(folder: Path) -> Iterable[Claim]:
    for path in sorted(folder.glob("*.json")):
        try:
            yield msgspec.convert(read_document(path), Claim)
        except (NpuError, msgspec.ValidationError) as error:
            logger.error("ignoring the prepared claim in %s: %s", path, error)


def _read_reservation(path: Path) -> list[int]:
    try:
        return msgspec.convert(read_document(path).get("cards"), list[int])
    except (NpuError, msgspec.ValidationError):  # The daemon's next claim writes it.
        return []
