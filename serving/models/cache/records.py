"""Records of which entry a remote source last gave, with all else that a load needs of the source.

A record is `ENTRY.SOURCE.record`, in a .stcm file's container for the sake of its checksum. Later
releases read it, so SOURCE must depend only on what the user asked for, and not on the code.
"""

import io
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from npu.compiler.options import DEFAULT_OPTIONS, CompileOptions
from npu.errors import ModelError
from npu.isa.dtypes import Array
from npu.isa.storage import stcm
from npu.isa.tile import Shape
from serving.core.config import ModelConfig
from serving.core.tensors import Tensors
from serving.models.cache.folder import CacheFolder, digest
from serving.repository.spec import Source

_DEFAULT_SECTION = "default:"


@dataclass(frozen=True)
class Record:
    """`shapes` are the input shapes of a .stcm source's programs."""

    entry_key: str
    shapes: tuple[dict[str, Shape], ...] = ()
    defaults: Tensors = field(default_factory=dict)  # Of the configuration's optional inputs.


class SourceRecord:
    """The place of the record for one source, checksum, set of options and set of inputs."""

    def __init__(
        self, cache: CacheFolder, source: Source, options: CompileOptions, config: ModelConfig
    ) -> None:
        # An option that a later release adds leaves the key as it was.
        chosen = sorted(x for x in vars(options).items() if x[1] != getattr(DEFAULT_OPTIONS, x[0]))
        has_batch_axis = bool(config.max_batch_size)
        inputs = [(x.name, x.optional, x.dims, x.reshape, has_batch_axis) for x in config.inputs]
        self._cache = cache
        self._suffix = f".{digest(source.location, source.sha256, chosen, inputs)}.record"

    def read(self) -> Record | None:
        """None if there is none, or it is damaged."""
        for path in self._files():
            with suppress(OSError, ModelError, *stcm.SIGNS_OF_DAMAGE):
                sections = stcm.read(np.fromfile(path, np.uint8))
                shapes = msgspec.json.decode(
                    sections["shapes"].tobytes(), type=tuple[dict[str, Shape], ...]
                )
                defaults = {
                    name.removeprefix(_DEFAULT_SECTION): np.load(io.BytesIO(data.tobytes()))
                    for name, data in sections.items()
                    if name.startswith(_DEFAULT_SECTION)
                }
                return Record(path.name.removesuffix(self._suffix), shapes, defaults)
        return None

    def write(self, record: Record, scratch_dir: Path) -> None:
        """Raises StorageError, and then the source has no record."""
        sections = {"shapes": msgspec.json.encode(record.shapes)}
        sections |= {_DEFAULT_SECTION + name: _npy(x) for name, x in record.defaults.items()}
        self.remove()
        stcm.write(file := scratch_dir / "record", sections)
        self._cache.add(file, self._cache.path / (record.entry_key + self._suffix)).release()

    def remove(self) -> None:
        for path in self._files():
            with suppress(OSError):
                path.unlink()

    def _files(self) -> list[Path]:
        return list(self._cache.path.glob(f"*{self._suffix}"))


def _npy(array: Array) -> bytes:
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    return buffer.getvalue()
