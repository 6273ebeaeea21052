"""The sha256 of a model, which covers its file and the files of its external data.

For a single file it is that file's SHA-256. Otherwise it is the SHA-256 of the files' digests in
hexadecimal, one a line: the model's file first, then the others, sorted by name.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import onnx

from npu.compiler.compiled import CompiledModel
from npu.errors import ModelError, quoted
from npu.runtime.loading.models import parse_model, read_file
from npu.sources.external_data import external_locations, load_external_data


@dataclass(frozen=True)
class HashedModel:
    """`digests` are those of the bytes that were loaded: the file, then each external tensor."""

    model: onnx.ModelProto | CompiledModel
    digests: tuple[str, ...]
    external_files: tuple[Path, ...] = ()

    @classmethod
    def read(cls, path: Path) -> "HashedModel":
        data = read_file(path)
        model, digest = parse_model(data), _sha256(data.data)
        if isinstance(model, CompiledModel):
            return cls(model, (digest,))
        files = tuple(path.parent / each for each in external_locations(model))
        tensors = load_external_data(model, path.parent)
        return cls(model, (digest, *(_sha256(each.raw_data) for each in tensors)), files)

    def sha256(self) -> str:
        """It reads the external files again, whole."""
        if not self.external_files:
            return self.digests[0]
        digests = (self.digests[0], *map(_file_sha256, self.external_files))
        return _sha256("".join(f"{each}\n" for each in digests).encode())

    def verify(self, expected: str) -> None:
        if (actual := self.sha256()) != expected:
            covered = ", for its file and its external data" if self.external_files else ""
            raise ModelError(
                f"expected the sha256 {expected}, got {actual}{covered}; "
                "`stc inspect MODEL --sha256` prints that of a copy that you trust"
            )


def _sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def _file_sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        name = quoted(path.name)
        raise ModelError(f"cannot read its external data {name}: {error.strerror}") from error
