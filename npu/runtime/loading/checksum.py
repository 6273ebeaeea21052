"""The sha256 of a model, which covers its file and the files of its external data.

For a single file it is that file's SHA-256. Otherwise it is the SHA-256 of the files' digests in
hexadecimal, one a line: the model's file first, then the others, sorted by name.
"""

import hashlib
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from npu.errors import ModelError
from npu.runtime.loading.models import ParsedModel, parse_file
from npu.sources.source_file import SourceFile


@dataclass(frozen=True)
class HashedModel:
    """`digests` are those of its files. Each later read of a file is verified against them."""

    model: ParsedModel
    digests: tuple[str, ...]
    _files: ExitStack

    @classmethod
    def read(cls, path: Path) -> "HashedModel":
        """Its files stay open until `close`."""
        with ExitStack() as stack:
            file = stack.enter_context(closing(SourceFile(path)))
            digest = file.sha256()
            model, external = parse_file(file, path.parent, stack)
            return cls(model, (digest, *(each.sha256() for each in external)), stack.pop_all())

    def close(self) -> None:
        self._files.close()

    def sha256(self) -> str:
        if len(self.digests) == 1:
            return self.digests[0]
        return hashlib.sha256("".join(f"{each}\n" for each in self.digests).encode()).hexdigest()

    def verify(self, expected: str) -> None:
        if (actual := self.sha256()) != expected:
            covered = ", for its file and its external data" if self.digests[1:] else ""
            raise ModelError(
                f"expected the sha256 {expected}, got {actual}{covered}; "
                "`stc inspect MODEL --sha256` prints that of a copy that you trust"
            )
