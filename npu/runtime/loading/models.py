"""Opens a model, in whichever form it comes, as a compiled model.

onnx and the frontend are imported only for an ONNX model: a .stcm file starts sooner without them.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from npu.compiler.compiled import CompiledModel
from npu.compiler.general import General, has_tied_axes, may_ignore_inputs
from npu.compiler.ir.named_axes import known_shapes
from npu.compiler.options import CARD_PRECISION, DEFAULT_OPTIONS, CompileOptions
from npu.errors import InputError, ModelError, quoted
from npu.isa.storage import stcm
from npu.progress import working_on
from npu.runtime.loading import stcm_files
from npu.runtime.loading.language_models import LanguageModel
from npu.runtime.loading.selection import NOT_TENSORS, select_model, select_tensor_model
from npu.runtime.loading.task_files import read_task_files, select_task_files
from npu.runtime.user_files.kernel_lists import KernelList, kernels_of
from npu.runtime.user_files.node_lists import NodeList, node_names
from npu.sources.addresses import naming_source
from npu.sources.bundle import Selector, SettingsSelector
from npu.sources.local.source_file import SourceFile
from npu.sources.resolve import fetched, is_remote

if TYPE_CHECKING:
    import onnx

    from npu.compiler.frontend.tensors import OnnxModel

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | CompiledModel"
ParsedModel: TypeAlias = "OnnxModel | CompiledModel"


def user_options(
    precision: str | None,
    level: int | None,
    keep_fp32: NodeList | None,
    kernels: KernelList | None,
    watch: Sequence[str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    weights: str | None = None,
) -> CompileOptions:
    """Options from a public function's or a command's arguments, reading any files they name."""
    kept, custom, lengths = node_names(keep_fp32), kernels_of(kernels), dict(dims or {})
    watched = (watch,) if isinstance(watch, str) else tuple(map(str, watch or ()))
    examples = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    return CompileOptions(
        precision, kept, watched, examples, None, level, custom, lengths, weights=weights
    )


def open_model(
    model: "ModelSource | OnnxModel",
    options: CompileOptions = DEFAULT_OPTIONS,
    self_contained: bool = False,
) -> CompiledModel:
    """Read a model and compile it, unless it is compiled already.

    A folder or repository gives its language model, if it has one.

    The general graph, for inputs whose axes of one name differ in length, is compiled lazily by
    reading `model` again. It is compiled now if the result must be `self_contained`, as for saving,
    or if the model is likely to need it. Only a `self_contained` model keeps its task's files.
    """
    with ExitStack() as stack:
        settings = select_task_files if self_contained else None
        parsed, files = _parse(model, select_model, stack, settings)
        if isinstance(parsed, LanguageModel):
            with naming(model), working_on("Compiling the model"):
                return parsed.compile(options)
        compiled = compile_parsed(model, parsed, options, self_contained)
        return replace(compiled, files=files) if files and not compiled.files else compiled


def open_tensor_model(model: ModelSource, options: CompileOptions) -> CompiledModel:
    """As `open_model`, for a caller that feeds tensors. See `parsed_model`."""
    with parsed_model(model) as parsed:
        return compile_parsed(model, parsed, options)


def open_to_measure(model: ModelSource, options: CompileOptions) -> CompiledModel:
    """As `open_model`, for an estimate or a profile: by default in the real card's precision."""
    compiled = open_model(model, replace(options, default_precision=CARD_PRECISION))
    if compiled.companions:
        with naming(model):
            raise InputError(
                "it is an encoder-decoder, and the figures would leave out its decoder; "
                "name one of its ONNX files, such as encoder_model.onnx"
            )
    return compiled


def compile_parsed(
    source: "ModelSource | OnnxModel",
    parsed: ParsedModel,
    options: CompileOptions,
    self_contained: bool = False,
) -> CompiledModel:
    """The rest of `open_model`, given what `parsed_model` makes of the source."""
    with naming(source):
        if isinstance(parsed, CompiledModel):
            return _adjusted(parsed, options)

        if options.weights:
            raise InputError(
                "only a language model's weights can be quantised: give its folder or "
                "repository, or leave the weights option out"
            )

        from npu.compiler.from_onnx import compile_onnx, with_general

        with working_on("Compiling the model"):
            usual = compile_onnx(parsed, options)
            if not has_tied_axes(usual.graph):
                return usual
            if self_contained or may_ignore_inputs(usual.graph):
                return with_general(parsed, options, usual)
    if isinstance(source, str | os.PathLike) and not is_remote(os.fspath(source)):
        source = Path(source).absolute()
    return replace(usual, make_general=partial(_general_from_source, source, options, usual))


def naming(source: object) -> AbstractContextManager[None]:
    """Errors in this block name the source, if it is a path or an address."""
    return naming_source(source) if isinstance(source, str | os.PathLike) else nullcontext()


@contextmanager
def parsed_model(model: "ModelSource | OnnxModel") -> Iterator[ParsedModel]:
    """For a caller that feeds tensors. So a folder gives its ONNX file, never a language model.

    The weights of an ONNX file are read lazily, so its files stay open until the block ends.
    """
    with ExitStack() as stack:
        parsed, _ = _parse(model, select_tensor_model, stack)
        is_decoder = isinstance(parsed, CompiledModel) and parsed.decoder
        if is_decoder or isinstance(parsed, LanguageModel):
            with naming(model):
                raise InputError(NOT_TENSORS)
        yield parsed


def _parse(
    model: object, select: Selector, stack: ExitStack, settings: SettingsSelector | None = None
) -> tuple["ParsedModel | LanguageModel", dict[str, bytes]]:
    """Also returns the files of an ONNX model's task, if there are `settings` to pick them."""
    if not isinstance(model, str | os.PathLike):
        return _parse_in_memory(model), {}
    bundle = stack.enter_context(fetched(model, select=select, settings=settings))
    with naming_source(model):
        if bundle.is_language_model:
            return LanguageModel.open(bundle, stack), {}
        file = stack.enter_context(closing(SourceFile(bundle.graph_path)))
        parsed = parse_file(file, bundle.graph_path.parent, stack)[0]
        return parsed, read_task_files(bundle) if settings else {}


def parse_file(
    file: SourceFile, folder: Path, stack: ExitStack
) -> tuple[ParsedModel, dict[str, SourceFile]]:
    """Also returns the files of its external data, which `stack` closes, by their sorted names."""
    if stcm_files.is_stcm(file):
        return stcm_files.from_file(file), {}

    from npu.runtime.loading import onnx_files

    return onnx_files.from_file(file, folder, stack)


def _parse_in_memory(model: object) -> ParsedModel:
    if isinstance(model, CompiledModel):
        return model
    if isinstance(model, bytes) and stcm.is_stcm(model):
        return stcm_files.from_bytes(model)

    import onnx

    from npu.compiler.frontend.tensors import OnnxModel
    from npu.runtime.loading import onnx_files

    if isinstance(model, bytes):
        return onnx_files.from_bytes(model)
    if isinstance(model, onnx.ModelProto):
        return OnnxModel(model)
    if isinstance(model, OnnxModel):
        return model
    raise InputError(f"a model is a path, bytes or a ModelProto, not {type(model).__name__}")


def _general_from_source(
    source: "ModelSource | OnnxModel", options: CompileOptions, usual: CompiledModel
) -> General:
    """Read the source again: keeping it open would keep its download, or a file that was replaced.

    The source is known to be unchanged if it compiles to the same usual graph and weights again.
    """
    from npu.compiler.from_onnx import compile_general, compiles_to

    with working_on("Compiling the model for axes that differ"), ExitStack() as stack:
        try:
            parsed = stack.enter_context(parsed_model(source))
            if isinstance(parsed, CompiledModel) or not compiles_to(parsed, options, usual):
                raise ModelError("it has changed since it was loaded")
        except (ModelError, InputError) as error:
            raise ModelError(
                f"for that the model's source is needed again ({error}); leave it in place, or "
                "load what `npu.compile` or `stc compile` makes of it"
            ) from error
        return compile_general(parsed, options, usual)


def _adjusted(model: CompiledModel, options: CompileOptions) -> CompiledModel:
    """Apply the options to a model that is compiled already, or reject those that cannot be."""
    if options.precision not in (None, model.precision):
        raise InputError(
            f"the model was compiled for {model.precision}, not {quoted(options.precision)}; "
            "leave the precision out, or compile its ONNX file again"
        )
    if options.calibration:
        raise InputError("the model is compiled already; to calibrate it, give its ONNX file")
    if options.keep_fp32 or options.watch:
        raise InputError(
            "the model is compiled already; to keep nodes in FP32 or watch tensors, "
            "give its ONNX file"
        )
    if options.weights:
        raise InputError(
            "the model is compiled already, and has its weights; leave the weights option out"
        )
    if model.decoder and (options.shapes or options.lengths):
        raise InputError("a language model takes text of any length; leave the shapes out")
    if options.kernels:
        raise InputError("the model is compiled already, and has its kernels; leave them out")
    if options.level is not None and options.level != model.level:
        model = replace(model, level=options.level, programs=())
    return model.taking(known_shapes(model.axes, options.shapes, options.lengths))
