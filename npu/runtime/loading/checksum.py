"""The sha256 of a model, which covers every file that is read of it.

For a single file it is that file's SHA-256. With external data it is the SHA-256 of the files'
digests in hexadecimal, one a line: the model's file first, then the others, sorted by name. For a
language model it is that of what `sha256sum` prints for its files, sorted by name.
"""

import hashlib
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from npu.errors import ModelError
from npu.runtime.loading.language_models import LanguageModel
from npu.runtime.loading.models import ParsedModel, parse_file
from npu.sources.bundle import Bundle
from npu.sources.local.source_file import SourceFile


@dataclass(frozen=True)
class HashedModel:
    """`digests` identify its files. Each later read of a file is verified against them."""

    model: "ParsedModel | LanguageModel"
    digests: tuple[str, ...]
    _files: ExitStack

    @classmethod
    def read(cls, bundle: Bundle) -> "HashedModel":
        """Its files stay open until `close`."""
        with ExitStack() as stack:
            if bundle.is_language_model:
                opened = LanguageModel.open(bundle, stack, hashed=True)
                lines = (f"{opened.files[x].sha256()}  {x}" for x in sorted(opened.files))
                return cls(opened, (_digest_of(lines),), stack.pop_all())
            file = stack.enter_context(closing(SourceFile(path := bundle.graph_path)))
            digest = file.sha256()
            model, external = parse_file(file, path.parent, stack)
            return cls(model, (digest, *(each.sha256() for each in external)), stack.pop_all())

    def close(self) -> None:
        self._files.close()

    def sha256(self) -> str:
        return _digest_of(self.digests) if self.digests[1:] else self.digests[0]

    def verify(self, expected: str) -> None:
        if (actual := self.sha256()) != expected:
            covered = ", for its file and its external data" if self.digests[1:] else ""
            if isinstance(self.model, LanguageModel):
                covered = f", for its {len(self.model.files)} files together"
            raise ModelError(
                f"expected the sha256 {expected}, got {actual}{covered}; "
                "`stc inspect MODEL --sha256` prints that of a copy that you trust"
            )


def _digest_of(lines: Iterable[str]) -> str:
    return hashlib.sha256("".join(f"{each}\n" for each in lines).encode()).hexdigest()
