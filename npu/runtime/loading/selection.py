"""Decides what model a folder or a repository holds, and which of its files that needs."""

from contextlib import closing, suppress
from typing import TypeVar

import msgspec

from npu.errors import InputError, ModelError, quoted
from npu.runtime.loading.task_files import PREPROCESSOR
from npu.sources.addresses import naming_source
from npu.sources.bundle import (
    USUAL_FILES,
    Bundle,
    Folder,
    first_of,
    select_usual_file,
    usual_files_not_found,
)
from npu.sources.local.bundle_files import open_member, read_settings
from npu.sources.local.paths import is_downward

CONFIG, GENAI_CONFIG, TOKENISER = "config.json", "genai_config.json", "tokenizer.json"
_LANGUAGE_SETTINGS = (
    CONFIG,
    GENAI_CONFIG,
    "generation_config.json",
    TOKENISER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
CHECKPOINT, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
_DECODER_FILES = (*USUAL_FILES, "onnx/decoder_model_merged.onnx", "decoder_model_merged.onnx")
# Many embedding models keep the architecture's name of the language model that they were made from.
_SENTENCE_TRANSFORMER = "modules.json"
_WHISPER_SETTINGS = (CONFIG, "generation_config.json", PREPROCESSOR, TOKENISER)
_ENCODER = "encoder_model.onnx"
_DECODERS = (("decoder_model_merged.onnx",), ("decoder_model.onnx", "decoder_with_past_model.onnx"))
_EXPORT_WHISPER = "`optimum-cli export onnx --model MODEL FOLDER` writes all that it needs"

NOT_TENSORS = (
    "it is a language model, which takes text and not tensors; "
    "use `npu.TextGenerator`, `stc chat` or `stc serve`"
)

_T = TypeVar("_T")


class _Config(msgspec.Struct):
    model_type: str = ""
    architectures: list[str] | None = None
    is_encoder_decoder: bool | None = None


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _UnusableError(Exception):
    """Why the folder gives no language model. Its ONNX file may still serve, as tensors."""


def select_model(folder: Folder) -> Bundle:
    """A language model if it has one: a checkpoint, or else an ONNX decoder. Else its ONNX file."""
    try:
        if folder.has(CONFIG) and _parsed(folder, CONFIG, _Config).model_type == "whisper":
            return _whisper(folder)
        if _is_language_model(folder):
            return _language_model(folder)
    except _UnusableError as error:
        if not first_of(folder, USUAL_FILES):
            raise folder.lacking(str(error)) from None
    return select_usual_file(folder)


def select_tensor_model(folder: Folder) -> Bundle:
    """For callers that feed tensors: its ONNX file, even if that is a language model's."""
    with suppress(_UnusableError):
        if not first_of(folder, USUAL_FILES) and _is_language_model(folder):
            raise InputError(f"{_name(folder)}: {NOT_TENSORS}, or name an ONNX file")
    return select_usual_file(folder)


def _is_language_model(folder: Folder) -> bool:
    if not folder.has(CONFIG):
        return folder.has(GENAI_CONFIG)
    config = _parsed(folder, CONFIG, _Config)
    classes = config.architectures or []
    is_causal = any(each.endswith(("ForCausalLM", "LMHeadModel")) for each in classes)
    if config.is_encoder_decoder or (classes and not is_causal):
        kind = "an encoder-decoder" if config.is_encoder_decoder else "no causal language model"
        raise _UnusableError(
            f"{quoted(', '.join(classes) or config.model_type)} is {kind}, so it runs only from "
            f"ONNX, on tensors; {usual_files_not_found(folder)}"
        )
    return bool(is_causal or config.model_type or folder.has(GENAI_CONFIG)) and not folder.has(
        _SENTENCE_TRANSFORMER
    )


def _language_model(folder: Folder) -> Bundle:
    """The weights are asked for last, so that a model which cannot be used is not downloaded."""
    if not folder.has(TOKENISER):
        raise _UnusableError(
            f"it has no {TOKENISER}; `save_pretrained` of its tokeniser in transformers writes one"
        )
    settings = tuple(filter(folder.has, _LANGUAGE_SETTINGS))
    try:
        graph, shards = "", _shards(folder)
    except _UnusableError:
        if not (graph := _onnx_decoder(folder)):
            raise
        shards = ()
    return Bundle(folder.root_of(TOKENISER), graph, shards, settings, is_language_model=True)


def _whisper(folder: Folder) -> Bundle:
    if missing := next((x for x in _WHISPER_SETTINGS if not folder.has(x)), None):
        raise _UnusableError(f"Whisper needs {missing}, which it lacks; {_EXPORT_WHISPER}")
    if not (encoder := first_of(folder, (f"onnx/{_ENCODER}", _ENCODER))):
        raise _UnusableError(f"Whisper runs from ONNX, and it has no {_ENCODER}; {_EXPORT_WHISPER}")
    for names in _DECODERS:
        decoders = tuple(encoder.replace(_ENCODER, name) for name in names)
        if all(map(folder.has, decoders)):
            root = folder.root_of(encoder)
            return Bundle(root, encoder, (), _WHISPER_SETTINGS, True, decoders=decoders)
    choices = ", or ".join(map(" and ".join, _DECODERS))
    raise _UnusableError(f"beside {encoder}, Whisper needs {choices}; {_EXPORT_WHISPER}")


def _onnx_decoder(folder: Folder) -> str:
    """The name of its file, or else an empty one."""
    from npu.compiler.onnx_decoders.interface import is_decoder, named_file
    from npu.runtime.loading.onnx_files import outline_of

    if folder.has(GENAI_CONFIG):
        with naming_source(_name(folder)):
            name = named_file(read_settings(folder.root_of(GENAI_CONFIG), GENAI_CONFIG))
            if name and not (is_downward(name) and name.isprintable()):
                raise ModelError(f"{GENAI_CONFIG}: {quoted(name)} is outside its folder")
        if name:
            return _present(folder, name, GENAI_CONFIG)
    for name in filter(folder.has, _DECODER_FILES):
        with (
            naming_source(f"{folder}{name}"),
            closing(open_member(folder.root_of(name), name)) as file,
        ):
            if is_decoder(outline_of(file).graph):
                return name
    return ""


def _shards(folder: Folder) -> tuple[str, ...]:
    from npu.compiler.frontend.checkpoints.config import parse_config
    from npu.compiler.frontend.checkpoints.importer import architecture_of

    if not folder.has(CONFIG):
        raise _UnusableError(f"it has no {CONFIG}")
    try:
        architecture_of(parse_config(read_settings(folder.root_of(CONFIG), CONFIG)))
    except ModelError as error:
        raise _UnusableError(error) from None
    if folder.has(CHECKPOINT):
        return (CHECKPOINT,)
    if not folder.has(SHARD_INDEX):
        raise _UnusableError(
            f"it has no {CHECKPOINT}, {SHARD_INDEX} or ONNX decoder. Pickled weights such as "
            "pytorch_model.bin are never loaded, since they can run code; `save_pretrained` in "
            "transformers converts them"
        )
    try:
        names = sorted(set(_parsed(folder, SHARD_INDEX, _Index).weight_map.values()))
        if not names:
            raise _UnusableError(f"{SHARD_INDEX} names no shard")
        for name in names:
            if not (is_downward(name) and name.isprintable() and name.endswith(".safetensors")):
                raise _UnusableError(
                    f"{SHARD_INDEX}: expected .safetensors files in its folder, got {quoted(name)}"
                )
    except _UnusableError as error:
        raise ModelError(f"{_name(folder)}: {error}") from None
    return tuple(_present(folder, name, SHARD_INDEX) for name in names)


def _present(folder: Folder, name: str, named_by: str) -> str:
    if not folder.has(name):
        raise folder.lacking(f"it has no {quoted(name)}, which {named_by} names")
    return name


def _parsed(folder: Folder, name: str, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(read_settings(folder.root_of(name), name), type=kind)
    except ModelError as error:
        raise _UnusableError(error) from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise _UnusableError(f"cannot read {name}: {error}") from error


def _name(folder: Folder) -> str:
    return str(folder).rstrip("/")
