"""Which NPC clusters a process may use, according to its environment."""

import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path

from npu.errors import DeviceError
from npu.hardware.ids import ClusterId
from npu.hardware.state.node import create_cards, find_clusters

STATE_DIR_VARIABLE = "STC_STATE_DIR"
DEVICES_VARIABLE = "STC_SET_DEVICES"
RESOURCE_NAME = "stream.com/npu"


def configured_state_dir(environ: Mapping[str, str]) -> Path | None:
    """The folder that STC_STATE_DIR names, or None if it is unset."""
    setting = environ.get(STATE_DIR_VARIABLE)
    if setting == "":
        raise DeviceError(f"{STATE_DIR_VARIABLE} is empty; name a folder of cards, or unset it")
    return None if setting is None else Path(setting).absolute()


def visible_clusters(environ: Mapping[str, str]) -> tuple[Path, list[ClusterId]]:
    """The state folder and its visible clusters, at least one, in id order."""
    state_dir = configured_state_dir(environ) or _embedded_state_dir(environ)
    try:
        present = find_clusters(state_dir)
    except OSError as error:
        raise DeviceError(f"cannot read {state_dir}: {error.strerror}") from error
    if not present:
        raise DeviceError(
            f"no NPU card in {state_dir}. In Kubernetes, ask for one in the container's "
            f"resources: `limits: {{{RESOURCE_NAME}: 1}}`. If the container has a ResourceClaim, "
            "the node's runtime has ignored it: turn CDI on, in containerd 1.7 with "
            f"`enable_cdi = true`. Elsewhere, unset {STATE_DIR_VARIABLE} to use the embedded card"
        )
    if DEVICES_VARIABLE in environ:
        return state_dir, _narrow(present, environ[DEVICES_VARIABLE])
    return state_dir, present


def _narrow(present: list[ClusterId], setting: str) -> list[ClusterId]:
    numbers = [number.strip() for number in setting.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", number) for number in numbers):
        raise DeviceError(
            f"{DEVICES_VARIABLE}: expected cluster ids with commas between them, such as 0,1; "
            f"got {setting!r}"
        )
    wanted = sorted({ClusterId.from_number(int(number)) for number in numbers})
    for cluster_id in wanted:
        if cluster_id not in present:
            choices = ",".join(str(int(choice)) for choice in present)
            raise DeviceError(
                f"{DEVICES_VARIABLE} names {cluster_id}, which is not here; choose from {choices}"
            )
    return wanted


def _embedded_state_dir(environ: Mapping[str, str]) -> Path:
    folder = Path(environ.get("TMPDIR") or "/tmp").absolute() / f"stream-npu-{os.geteuid()}"
    create_embedded_card(folder)  # Every caller does, so none finds it incomplete.
    return folder


def create_embedded_card(folder: Path) -> None:
    """Create it in this private folder, or restore what a cleaner of /tmp has removed."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise DeviceError(
            f"cannot make the embedded card in {folder}: {error.strerror}; "
            "set TMPDIR to a folder that you can write"
        ) from error
    # The name is predictable, so another user may have got there first.
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise DeviceError(
            f"{folder} is not a private folder of yours, so the embedded card cannot live there; "
            "remove it, or set TMPDIR to another folder"
        )
    create_cards(folder, 1)
