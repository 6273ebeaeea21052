"""The Container Device Interface (CDI): files that tell the runtime what a device consists of."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from deviceplugin.inventory.mounts import CONTAINER_ENV, Mount
from npu.errors import StorageError
from npu.files import atomic_write

CDI_DIR = Path("/var/run/cdi")

_VERSION = "0.5.0"  # The first in which a device's name may start with a digit, as a UID may.


class CdiFiles:
    """A file for each claim. Its UID is in the devices' names too, since runtimes cache by name."""

    def __init__(self, folder: Path, driver: str) -> None:
        self.folder = folder
        self._driver = driver
        self._kind = f"{driver}/claim"

    def device_name(self, uid: str, device_id: str) -> str:
        """The fully qualified name, which the kubelet passes on to the runtime."""
        return f"{self._kind}={uid}-{device_id}"

    def write(self, uid: str, mounts: Mapping[str, Sequence[Mount]]) -> bool:
        """Describe a claim, given each device's mounts. False if its file was right already."""
        env = [f"{name}={value}" for name, value in CONTAINER_ENV.items()]
        devices = [
            {"name": f"{uid}-{device_id}", "containerEdits": {"mounts": list(map(_mount, each))}}
            for device_id, each in mounts.items()
        ]
        spec = {"cdiVersion": _VERSION, "kind": self._kind, "containerEdits": {"env": env}}
        content = json.dumps(spec | {"devices": devices}, indent=2).encode()
        with suppress(OSError):
            if self._path(uid).read_bytes() == content:
                return False
        with suppress(OSError):  # The write then says what is wrong.
            self.folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(self._path(uid)) as file:
            file.write(content)
        return True

    def remove(self, uid: str) -> None:
        try:
            self._path(uid).unlink(missing_ok=True)
        except OSError as error:
            raise StorageError(f"cannot remove {self._path(uid)}: {error.strerror}") from error

    def _path(self, uid: str) -> Path:
        return self.folder / f"{self._driver}-{uid}.json"


def _mount(mount: Mount) -> dict[str, object]:
    return {
        "hostPath": mount.host_path,
        "containerPath": mount.container_path,
        "type": "bind",
        "options": ["bind", "ro" if mount.read_only else "rw", "nosuid", "nodev", "noexec"],
    }
