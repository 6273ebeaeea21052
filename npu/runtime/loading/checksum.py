"""The sha256 of a model, which covers every file that is used of it.

For a single file it is that file's SHA-256. With external data it is the SHA-256 of the files'
digests in hexadecimal, one a line: the model's file first, then the others, sorted by name. For a
language model, or one with a task's files, it is that of what `sha256sum` prints for all its files,
sorted by name.
"""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from npu.compiler.compiled import CompiledModel
from npu.errors import ModelError
from npu.runtime.loading.language_models import LanguageModel
from npu.runtime.loading.models import ParsedModel, parse_file
from npu.runtime.loading.task_files import problem_of, read_task_files, without_task_files
from npu.sources.bundle import Bundle
from npu.sources.local.source_file import SourceFile

# In place of the task's files of a model whose checksum is that of its graph alone.
NOT_COVERED = without_task_files(
    "its sha256 covers only its ONNX graph, so its tokeniser and settings are not used; "
    "replace it with the one that `stc inspect MODEL --sha256` prints"
)


@dataclass(frozen=True)
class HashedModel:
    """Each later read of a file is verified against its digest.

    `task_files` came with `model`, and are for `CompiledModel.files`.
    """

    model: "ParsedModel | LanguageModel"
    _digests: tuple[str, ...]
    _files: ExitStack
    _listed: Mapping[str, str] = field(default_factory=dict)  # By name, if the names count.
    task_files: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(cls, bundle: Bundle) -> "HashedModel":
        """Its files stay open until `close`."""
        with ExitStack() as stack:
            if bundle.is_language_model:
                opened = LanguageModel.open(bundle, stack, hashed=True)
                listed = {name: file.sha256() for name, file in opened.files.items()}
                return cls(opened, (_digest_of_list(listed),), stack.pop_all(), listed)
            file = stack.enter_context(closing(SourceFile(path := bundle.graph_path)))
            listed = {bundle.graph: file.sha256()}
            model, external = parse_file(file, path.parent, stack)
            digests = (file.sha256(), *(each.sha256() for each in external.values()))
            folder = PurePosixPath(bundle.graph).parent
            listed |= {str(folder / name): each.sha256() for name, each in external.items()}
            task_files = {} if isinstance(model, CompiledModel) else read_task_files(bundle, listed)
            has_task = task_files and not problem_of(task_files)
            return cls(model, digests, stack.pop_all(), listed if has_task else {}, task_files)

    def close(self) -> None:
        self._files.close()

    def sha256(self) -> str:
        return _digest_of_list(self._listed) if self._listed else self.graph_sha256()

    def verify(self, expected: str) -> Mapping[str, bytes]:
        """Gives the task's files to use. The checksum of its graph alone vouches for none."""
        if expected == self.graph_sha256():
            return NOT_COVERED if self.task_files else {}
        if expected == self.sha256():
            return self.task_files
        covered = ", for its file and its external data" if self._digests[1:] else ""
        if self._listed:
            covered = f", for its {len(self._listed)} files together"
        elif problem := problem_of(self.task_files):
            covered += f", without its tokeniser and settings ({problem})"
        raise ModelError(
            f"expected the sha256 {expected}, got {self.sha256()}{covered}; "
            "`stc inspect MODEL --sha256` prints that of a copy that you trust"
        )

    def graph_sha256(self) -> str:
        """Without its task's files."""
        return _digest_of(self._digests) if self._digests[1:] else self._digests[0]


def _digest_of_list(digests: Mapping[str, str]) -> str:
    return _digest_of(f"{digests[name]}  {name}" for name in sorted(digests))


def _digest_of(lines: Iterable[str]) -> str:
    return hashlib.sha256("".join(f"{each}\n" for each in lines).encode()).hexdigest()
