"""A text task's settings, from the model's own files, from the user, or else by assumption."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec

from npu.compiler.ir.graph import Graph
from npu.errors import ModelError, quoted
from npu.runtime.loading.task_files import (
    MODULES,
    PREPROCESSOR,
    SENTENCE_CONFIG,
    TOKENISER,
    TRANSFORMER_CONFIGS,
)
from npu.tasks.scores import activation_for, logits_of
from npu.tasks.text.head import EncoderSettings
from npu.tasks.text.modules import POOLING_MODES, Modules, read_modules, torch_function
from npu.tokenising.model_files import Files, json_object, parsed

EMBEDDING, RERANKING, CLASSIFICATION = "embedding", "reranking", "text-classification"
ASSUMED_MAX_LENGTH = 512

TOKENISER_SETTINGS = ("config.json", "tokenizer_config.json", *TRANSFORMER_CONFIGS)
_TOKEN_OUTPUTS, _ROW_OUTPUT = ("token_embeddings", "last_hidden_state"), "sentence_embedding"
# Their positions start after the padding token's id.
_OFFSET_POSITIONS = (
    *("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer"),
    *("data2vec-text", "esm", "ibert", "luke", "roberta-prelayernorm", "xmod"),
)
# Settings of a Transformer module that change its tokens or its model.
_OVERRIDES = (
    *("processing_kwargs", "processor_kwargs", "tokenizer_args", "tokenizer_name_or_path"),
    *("config_kwargs", "config_args", "query_expansion"),
)
_NO_LENGTH = 10**9  # transformers writes 1e30 for a tokeniser that has no limit.


class _Config(msgspec.Struct):
    model_type: str = ""
    architectures: list[str] | None = None
    is_encoder_decoder: bool | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    hidden_size: int | None = None
    num_labels: int | None = None
    pad_token_id: int | None = None
    id2label: dict[str, str | int] | None = None
    problem_type: str | None = None
    sentence_transformers: dict[str, str] = {}
    sbert_ce_default_activation_function: str | None = None

    @property
    def first_position(self) -> int:
        padding = 1 if self.pad_token_id is None else self.pad_token_id
        return padding + 1 if self.model_type in _OFFSET_POSITIONS else 0


class _TokeniserConfig(msgspec.Struct):
    model_max_length: Annotated[float, msgspec.Meta(gt=0)] | None = None


class _SentenceConfig(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: int | None = None


class _Modality(msgspec.Struct):
    method: str = "forward"
    method_output_name: Any = _TOKEN_OUTPUTS[1]


class _TransformerConfig(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: dict[str, _Modality] = {}


@dataclass(frozen=True)
class Choices:
    """What the user has set."""

    pooling: str | None = None
    normalise: bool | None = None
    max_length: int | None = None


@dataclass(frozen=True)
class TokeniserSettings:
    max_length: int  # In tokens, special ones included.
    is_stated: bool  # Whether the user or a file gives that.
    lower_case: bool


@dataclass(frozen=True)
class TextSettings:
    encoder: EncoderSettings
    pooling: tuple[str, ...] = ()  # By sentence-transformers' names.
    include_prompt: bool = True  # Whether a prompt's tokens are pooled.
    labels: tuple[str, ...] = ()
    relevance: str = ""  # CrossEncoder's activation. The `encoder` has that of a classifier.
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    assumed: tuple[str, ...] = ()  # Such as "pooling=mean".


def task_of(files: Files) -> str | None:
    """None if they describe no text task."""
    if TOKENISER not in files or PREPROCESSOR in files:
        return None
    config = parsed(files, "config.json", _Config)
    classes = config.architectures or []
    is_classifier = any(each.endswith("ForSequenceClassification") for each in classes)
    if is_classifier and not (MODULES in files and read_modules(files).pooling):
        label_count = len(config.id2label or ()) or config.num_labels
        return RERANKING if label_count == 1 else CLASSIFICATION
    has_head = any(re.search("For[A-Z]|Head|WithProjection", each) for each in classes)
    is_encoder = not (has_head or config.is_encoder_decoder)
    is_pretrained = any(each.endswith(("ForMaskedLM", "ForPreTraining")) for each in classes)
    return EMBEDDING if MODULES in files or is_encoder or is_pretrained else None


def read_settings(task: str, files: Files, graph: Graph, choices: Choices) -> TextSettings:
    config = parsed(files, "config.json", _Config)
    sentence = parsed(files, SENTENCE_CONFIG, _SentenceConfig)
    if sentence.truncate_dim:
        raise ModelError(f"{SENTENCE_CONFIG}: truncate_dim is not supported")
    _check_transformer(files)
    prompts = {name: text or "" for name, text in sentence.prompts.items()}
    if (default := sentence.default_prompt_name) is not None and default not in prompts:
        raise ModelError(f"{SENTENCE_CONFIG}: it has no prompt {quoted(default)}")
    if task == EMBEDDING:
        found = _embedding(files, graph, config, choices)
    else:
        found = _scoring(task, files, graph, config, sentence)
    return replace(
        found,
        encoder=replace(found.encoder, first_position=config.first_position),
        prompts=prompts,
        default_prompt=prompts[default] if default is not None else "",
    )


def read_tokeniser_settings(files: Files, choices: Choices) -> TokeniserSettings:
    config = parsed(files, "config.json", _Config)
    transformer = parsed(files, _transformer_config(files), _TransformerConfig)
    tokeniser = parsed(files, "tokenizer_config.json", _TokeniserConfig)
    positions = config.max_position_embeddings or config.n_positions or 0
    most = positions - config.first_position if positions > 0 else _NO_LENGTH
    if (choices.max_length or 0) > most:
        raise ModelError(f"max_length: the model has {most} positions, got {choices.max_length}")
    stated = choices.max_length or transformer.max_seq_length or tokeniser.model_max_length
    length = int(min(most, stated or _NO_LENGTH))
    is_stated = length < _NO_LENGTH
    length = length if is_stated else ASSUMED_MAX_LENGTH
    return TokeniserSettings(length, is_stated, transformer.do_lower_case)


def _transformer_config(files: Files) -> str:
    return next((each for each in TRANSFORMER_CONFIGS if each in files), TRANSFORMER_CONFIGS[0])


def _check_transformer(files: Files) -> None:
    name = _transformer_config(files)
    modalities = parsed(files, name, _TransformerConfig).modality_config
    text, given = modalities.get("text", _Modality()), json_object(files, name)
    is_usual = text.method == "forward" and text.method_output_name in (_TOKEN_OUTPUTS[1], "logits")
    for what, is_set in {
        **{each: given.get(each) for each in _OVERRIDES},
        "a chat template": "message" in modalities,
        "a modality_config that takes another output of the model": not is_usual,
    }.items():
        if is_set:
            raise ModelError(f"{name}: {what} is not supported")


def _token_output(graph: Graph, width: int | None) -> str | None:
    """One that has no usual name must be the only one that could be the last layer's states."""
    if named := next((name for name in _TOKEN_OUTPUTS if name in graph.outputs), None):
        return named
    others = [
        name
        for name, node in graph.outputs.items()
        if node.rank == 3 and "logits" not in name and width in (None, node.shape[2])
    ]
    return others[0] if len(others) == 1 else None


def _embedding(files: Files, graph: Graph, config: _Config, choices: Choices) -> TextSettings:
    of_tokens = _token_output(graph, config.hidden_size)
    is_described = MODULES in files
    assumed: list[str] = []
    if _ROW_OUTPUT in graph.outputs and not (choices.pooling or (is_described and of_tokens)):
        output, modules = _ROW_OUTPUT, Modules()  # The graph has every module in it.
        if is_described:
            modules = replace(read_modules(files), pooling=(), dense=())
    elif not of_tokens:
        raise ModelError(
            f"it has no output {_TOKEN_OUTPUTS[1]}, nor just one with a vector for each token; "
            "export it for feature extraction"
        )
    elif is_described:
        output, modules = of_tokens, read_modules(files)
        if not (modules.pooling or choices.pooling):
            raise ModelError(f"{MODULES} has no Pooling module; set pooling")
    else:
        output, modules = of_tokens, Modules(("mean",), normalise=True)
        chosen = {"pooling=mean": choices.pooling, "normalise=true": choices.normalise}
        assumed = [what for what, choice in chosen.items() if choice is None]
    pooling = (choices.pooling,) if choices.pooling else modules.pooling
    normalise = modules.normalise if choices.normalise is None else choices.normalise
    in_head = tuple(POOLING_MODES[each][1] for each in pooling)
    return TextSettings(
        EncoderSettings(output, in_head, modules.dense, "normalise" if normalise else "raw"),
        pooling=pooling,
        include_prompt=modules.include_prompt,
        assumed=tuple(assumed),
    )


def _scoring(
    task: str, files: Files, graph: Graph, config: _Config, sentence: _SentenceConfig
) -> TextSettings:
    if MODULES in files and (modules := read_modules(files)) != Modules():
        kind = "Pooling" if modules.pooling else "Dense" if modules.dense else "Normalize"
        raise ModelError(f"{MODULES}: {kind} is not supported for {task}")
    output, labels = logits_of(graph, config.id2label)
    count = len(labels)
    if task == RERANKING and count != 1:
        raise ModelError(f"reranking needs one score for each pair, but the model gives {count}")
    encoder = EncoderSettings(output, activation=activation_for(config.problem_type, count))
    relevance = _relevance(config, sentence) if task == RERANKING else ""
    return TextSettings(encoder, labels=labels, relevance=relevance)


def _relevance(config: _Config, sentence: _SentenceConfig) -> str:
    path = (
        sentence.activation_fn
        or config.sentence_transformers.get("activation_fn")
        or config.sbert_ce_default_activation_function
    )
    if (function := torch_function(path) if path else "sigmoid") not in ("identity", "sigmoid"):
        raise ModelError(f"the activation function {quoted(path)} is not supported")
    return "raw" if function == "identity" else function
