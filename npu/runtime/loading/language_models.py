"""Opens the bundle of a language model, and compiles it to a decoder's step."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from npu.compiler.compiled import CompiledModel
from npu.compiler.options import CompileOptions
from npu.errors import ModelError, quoted
from npu.files import SourceReadError
from npu.runtime.loading.selection import CONFIG
from npu.sources.bundle import Bundle
from npu.sources.local.bundle_files import MAX_OPEN_FILES, open_member, settings_in
from npu.sources.local.source_file import SourceFile

if TYPE_CHECKING:
    from npu.compiler.frontend.tensors import OnnxModel


@dataclass(frozen=True)
class LanguageModel:
    """`weights` are a checkpoint's shards, or an ONNX decoder. `files` are all, by name.

    If it has `decoders`, as Whisper does, `weights` are their encoder.
    """

    settings: Mapping[str, bytes]
    weights: "Sequence[SourceFile] | OnnxModel"
    files: Mapping[str, SourceFile]
    decoders: "Sequence[OnnxModel]" = ()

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
        if not bundle.graph:
            return cls(settings, [files[name] for name in bundle.shards], files)

        from npu.runtime.loading import onnx_files

        models = []
        for name in bundle.graphs:
            model, external = onnx_files.from_file(
                files[name], (bundle.folder / name).parent, stack
            )
            models.append(model)
            for location, file in external.items():
                files[str(PurePosixPath(name).parent / location)] = file
                if hashed:
                    file.sha256()
        return cls(settings, models[0], files, models[1:])

    def compile(self, options: CompileOptions) -> CompiledModel:
        from npu.compiler.from_checkpoint import compile_checkpoint
        from npu.compiler.from_encoder_decoder import compile_encoder_decoder
        from npu.compiler.from_onnx_decoder import compile_onnx_decoder
        from npu.compiler.frontend.tensors import OnnxModel

        if not isinstance(self.weights, OnnxModel):
            compiled = compile_checkpoint(self.settings[CONFIG], self.weights, options)
            return replace(compiled, files=self.settings)
        if self.decoders:
            compiled = compile_encoder_decoder(self.weights, self.decoders, options)
            return replace(compiled, files=self.settings)
        try:
            compiled = compile_onnx_decoder(self.weights, self.settings, options)
        except SourceReadError:
            raise
        except ModelError as error:
            raise ModelError(
                f"its ONNX decoder cannot generate text: {error}. To run it on tensors, name its "
                f"file, {quoted(next(iter(self.files)))}"
            ) from error
        return replace(compiled, files=self.settings)
