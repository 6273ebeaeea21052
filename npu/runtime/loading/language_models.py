"""Opens the bundle of a language model, and compiles it to a decoder's step."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from npu.compiler.compiled import CompiledModel
from npu.compiler.options import CompileOptions
from npu.runtime.loading.selection import CONFIG
from npu.sources.bundle import Bundle
from npu.sources.bundle_files import MAX_OPEN_FILES, open_member, settings_in
from npu.sources.source_file import SourceFile


@dataclass(frozen=True)
class LanguageModel:
    """Its weights are read when it is compiled. `files` has all that are open, by name."""

    settings: Mapping[str, bytes]
    weights: Sequence[SourceFile]
    files: Mapping[str, SourceFile]

    @classmethod
    def open(cls, bundle: Bundle, stack: ExitStack, hashed: bool = False) -> "LanguageModel":
        """`stack` closes its files. If `hashed`, all that is read of them matches their digests."""
        files = {}
        for number, name in enumerate(bundle.names):
            file = open_member(bundle.folder, name, keep_open=number < MAX_OPEN_FILES)
            files[name] = stack.enter_context(closing(file))
            if hashed:
                file.sha256()
        settings = {name: settings_in(files[name], name) for name in bundle.settings}
        return cls(settings, [files[name] for name in bundle.shards], files)

    def compile(self, options: CompileOptions) -> CompiledModel:
        from npu.compiler.from_checkpoint import compile_checkpoint

        compiled = compile_checkpoint(self.settings[CONFIG], self.weights, options)
        return replace(compiled, files=self.settings)
