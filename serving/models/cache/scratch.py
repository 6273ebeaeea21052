"""Folders for one load's downloads and compiler output.

They lie outside the cache, as their size is not known until they are written.
"""

import shutil
import tempfile
import weakref
from pathlib import Path

from npu.errors import StorageError
from npu.folders import writable_cache_dir
from serving.models.cache.pins import Pin, is_pinned, locked

_PIN_FILE = ".in-use"


class Scratch:
    """A new folder, until it is removed or garbage-collected. It clears those of dead daemons."""

    def __init__(self) -> None:
        parent = writable_cache_dir("loading")
        try:
            with locked(parent):
                for other in parent.iterdir():
                    if not is_pinned(other / _PIN_FILE):
                        shutil.rmtree(other, ignore_errors=True)
                self.path = Path(tempfile.mkdtemp(dir=parent))
                (self.path / _PIN_FILE).touch()
                pin = Pin(self.path / _PIN_FILE)
        except OSError as error:
            raise StorageError(f"cannot write to {parent}: {error.strerror}") from error
        self.remove = weakref.finalize(self, _remove, self.path, pin)


def _remove(folder: Path, pin: Pin) -> None:
    pin.release()
    shutil.rmtree(folder, ignore_errors=True)
