"""A text task's settings, from the model's own files, from the user, or else by assumption."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec

from npu.compiler.ir.graph import Graph
from npu.errors import ModelError, quoted
from npu.runtime.loading.task_files import MODULES, PREPROCESSOR, TOKENISER
from npu.tasks.scores import activation_for, logits_of
from npu.tasks.text.head import EncoderSettings
from npu.tasks.text.modules import POOLING_MODES, Modules, parsed, read_modules, torch_function
from npu.tokenising.batches import Side
from npu.tokenising.model_files import Files

EMBEDDING, RERANKING, CLASSIFICATION = "embedding", "reranking", "text-classification"
ASSUMED_MAX_LENGTH = 512

_SENTENCE_CONFIG, _TRANSFORMER_CONFIG = (
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)
TOKENISER_SETTINGS = ("config.json", "tokenizer_config.json", _TRANSFORMER_CONFIG)
_TOKEN_OUTPUTS, _ROW_OUTPUT = ("token_embeddings", "last_hidden_state"), "sentence_embedding"
# Their positions start after the padding token's id.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")
_NO_LENGTH = 10**9  # transformers writes 1e30 for a tokeniser that has no limit.


class _Config(msgspec.Struct):
    model_type: str = ""
    architectures: list[str] | None = None
    is_encoder_decoder: bool | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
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
    truncation_side: Side = "right"


class _SentenceConfig(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: int | None = None


class _TransformerConfig(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] | None = None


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
    truncation_side: Side


@dataclass(frozen=True)
class TextSettings:
    encoder: EncoderSettings
    pooling: tuple[str, ...] = ()  # By sentence-transformers' names.
    include_prompt: bool = True  # Whether a prompt's tokens are pooled.
    labels: tuple[str, ...] = ()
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
        return RERANKING if len(config.id2label or ()) == 1 else CLASSIFICATION
    has_head = any(re.search("For[A-Z]|Head", each) for each in classes)
    is_encoder = not (has_head or config.is_encoder_decoder)
    is_pretrained = any(each.endswith(("ForMaskedLM", "ForPreTraining")) for each in classes)
    return EMBEDDING if MODULES in files or is_encoder or is_pretrained else None


def read_settings(task: str, files: Files, graph: Graph, choices: Choices) -> TextSettings:
    config, sentence = (
        parsed(files, "config.json", _Config),
        parsed(files, _SENTENCE_CONFIG, _SentenceConfig),
    )
    transformer = parsed(files, _TRANSFORMER_CONFIG, _TransformerConfig)
    for what, is_set in {
        f"{_SENTENCE_CONFIG}: truncate_dim": sentence.truncate_dim,
        f"{_TRANSFORMER_CONFIG}: processing_kwargs": transformer.processing_kwargs,
        f"{_TRANSFORMER_CONFIG}: a chat template": "message" in transformer.modality_config,
    }.items():
        if is_set:
            raise ModelError(f"{what} is not supported")
    prompts = {name: text or "" for name, text in sentence.prompts.items()}
    if (default := sentence.default_prompt_name) is not None and default not in prompts:
        raise ModelError(f"{_SENTENCE_CONFIG}: it has no prompt {quoted(default)}")
    if task == EMBEDDING:
        found = _embedding(files, graph, choices)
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
    transformer = parsed(files, _TRANSFORMER_CONFIG, _TransformerConfig)
    tokeniser = parsed(files, "tokenizer_config.json", _TokeniserConfig)
    positions = config.max_position_embeddings or config.n_positions or 0
    most = positions - config.first_position if positions > 0 else _NO_LENGTH
    if (choices.max_length or 0) > most:
        raise ModelError(f"max_length: the model has {most} positions, got {choices.max_length}")
    stated = choices.max_length or transformer.max_seq_length or tokeniser.model_max_length
    length = int(min(most, stated or _NO_LENGTH))
    is_stated = length < _NO_LENGTH
    return TokeniserSettings(
        length if is_stated else ASSUMED_MAX_LENGTH,
        is_stated,
        transformer.do_lower_case,
        tokeniser.truncation_side,
    )


def _embedding(files: Files, graph: Graph, choices: Choices) -> TextSettings:
    of_tokens = [name for name in _TOKEN_OUTPUTS if name in graph.outputs]
    of_tokens += [k for k, x in graph.outputs.items() if x.rank == 3 and "logits" not in k]
    is_described = MODULES in files
    assumed: list[str] = []
    if _ROW_OUTPUT in graph.outputs and not (choices.pooling or (is_described and of_tokens)):
        output, modules = _ROW_OUTPUT, Modules()  # The graph has every module in it.
        if is_described:
            modules = replace(read_modules(files), pooling=(), dense=())
    elif not of_tokens:
        raise ModelError(
            f"it has no output with a vector for each token, such as {_TOKEN_OUTPUTS[1]}; "
            "export it for feature extraction"
        )
    elif is_described:
        output, modules = of_tokens[0], read_modules(files)
        if not (modules.pooling or choices.pooling):
            raise ModelError(f"{MODULES} has no Pooling module; set pooling")
    else:
        output, modules = of_tokens[0], Modules(("mean",), normalise=True)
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
    activation = _activation(task, count, config, sentence)
    return TextSettings(EncoderSettings(output, activation=activation), labels=labels)


def _activation(task: str, label_count: int, config: _Config, sentence: _SentenceConfig) -> str:
    """A reranker's is CrossEncoder's, and a classifier's that of transformers' pipeline."""
    path = (
        sentence.activation_fn
        or config.sentence_transformers.get("activation_fn")
        or config.sbert_ce_default_activation_function
    )
    if task == RERANKING and path:
        if (function := torch_function(path)) not in ("identity", "sigmoid"):
            raise ModelError(f"the activation function {quoted(path)} is not supported")
        return "raw" if function == "identity" else function
    return activation_for(None if task == RERANKING else config.problem_type, label_count)
