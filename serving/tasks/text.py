"""Embedding, reranking and text classification: a tokeniser, and an engine for its tokens."""

from collections.abc import Sequence
from functools import partial

from npu.errors import ModelError
from npu.isa.dtypes import Array
from npu.runtime.loading.task_files import MODULES
from npu.tasks.text.encoder import RowOptions, TextEncoder
from npu.tasks.text.settings import (
    CLASSIFICATION,
    EMBEDDING,
    RERANKING,
    Choices,
    read_settings,
    read_tokeniser_settings,
    task_of,
)
from npu.tokenising.batches import BatchTokeniser, Tokens
from npu.tokenising.model_files import Files
from serving.engines.engine import Engine
from serving.engines.token_batching.token_batcher import TokenBatcher, TokenBatcherHooks
from serving.tasks.task import Task, TaskHost, TaskKind, TaskSource
from serving.tasks.tokenising import LengthLimit, Tokenising


class TextTask(Task):
    options: tuple[str, ...] = ("max_length",)

    def __init__(self, source: TaskSource) -> None:
        options = source.options
        choices = Choices(options.pooling, options.normalise, options.max_length)
        self.text = text = read_settings(self.name, source.files, source.compiled.graph, choices)
        own = read_tokeniser_settings(source.files, choices)
        tokeniser = BatchTokeniser(source.files, own.lower_case, source.target.budget)
        self.max_length, self.truncation_side = own.max_length, tokeniser.truncation_side
        self.tokenising = Tokenising(tokeniser)
        source.resources.callback(self.tokenising.close)
        if own.max_length <= tokeniser.added_to_text:
            raise ModelError(f"max_length: {own.max_length} tokens leave no room for any text")
        self._encoder = TextEncoder(source.compiled, source.model, text.encoder, source.place)
        self._encoder.prepare(own.max_length)
        self.width = self._encoder.width
        self.settings = {"max_length": own.max_length}
        # A sentence embedder is often trained on shorter texts than its tokeniser allows.
        is_stated = own.is_stated and (self.name != EMBEDDING or MODULES in source.files)
        length = [] if is_stated or options.max_length else [f"max_length={own.max_length}"]
        if assumed := ", ".join([*text.assumed, *length]):
            self.assumptions = [f"assumed {assumed}, which its files do not state"]

    def start(self, host: TaskHost) -> Sequence[Engine]:
        tokens = host.metrics.encoded_tokens.labels(host.name, host.version)
        hooks = TokenBatcherHooks(
            host.scheduler.wake, host.make_room, host.count_run, host.count_result, tokens.inc
        )
        self._engine = TokenBatcher(self._encoder, host.limits, hooks)
        self._count_inputs = host.count_inputs
        return [self._engine]

    async def rows(self, tokens: Sequence[Tokens], options: RowOptions) -> Array:
        """One for each text: a vector, or scores."""
        ids, type_ids = [each.ids for each in tokens], [each.type_ids for each in tokens]
        rows = await self._engine.encode(ids, type_ids, options)
        self._count_inputs(len(rows))
        return rows


class Embedding(TextTask):
    name, options = EMBEDDING, ("pooling", "normalise", "max_length")

    def __init__(self, source: TaskSource) -> None:
        super().__init__(source)
        self.settings = {
            **self.settings,
            "pooling": ",".join(self.text.pooling) or "in the graph",
            "normalise": self.text.encoder.activation == "normalise",
            "dimensions": self.width,
        }

    async def unpooled_tokens(self, prompt: str) -> int:
        """How many of a text's first tokens are the prompt's, if those are not to be pooled."""
        if self.text.include_prompt or not prompt:
            return 0
        (found,) = await self.tokenising.tokenise([prompt], LengthLimit(self.max_length, "right"))
        return len(found.ids) - (
            not self.tokenising.tokeniser.special_ids.isdisjoint(found.ids[-1:])
        )


class Classification(TextTask):
    name = CLASSIFICATION


class Reranking(Classification):
    """A classifier of pairs, with one label."""

    name = RERANKING


def _is_for(task: str, files: Files) -> bool:
    return task_of(files) == task


TEXT_KINDS = tuple(
    TaskKind(each.name, partial(_is_for, each.name), each, each.options)
    for each in (Embedding, Reranking, Classification)
)
