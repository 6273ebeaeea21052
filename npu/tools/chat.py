"""`stc chat`."""

import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

import npu
from npu.errors import InputError, PromptTooLongError
from npu.tools import options

if TYPE_CHECKING:
    from npu.generation.generator import TextGenerator

_MAX_LINE_BYTES = 16 << 20
# Old turns are forgotten until this share of the context is left for the reply.
_REPLY_SHARE = 1 / 4
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _setting(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{text} By default, the model's.")


def chat(
    model: Annotated[
        str,
        typer.Argument(
            help="A language model's folder or .stcm file, or hf://owner/repo[@revision].",
            show_default=False,
        ),
    ],
    weights: options.Weights = None,
    prompt: Annotated[
        str | None,
        typer.Option("--prompt", "-p", metavar="TEXT", help="Answer only this, and read no input."),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: Annotated[int | None, _setting("N", "The most tokens in a reply.")] = None,
    temperature: Annotated[float | None, _setting("T", "0 takes the likeliest token.")] = None,
    top_p: Annotated[float | None, _setting("P", "Sample within this probability.")] = None,
    top_k: Annotated[int | None, _setting("K", "Sample among this many tokens.")] = None,
    min_p: Annotated[float | None, _setting("P", "The least share of the likeliest's.")] = None,
    repetition_penalty: Annotated[float | None, _setting("R", "Over 1, it repeats less.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="For the same text again.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End a reply before this. Repeatable.")
    ] = None,
    threads: options.Threads = None,
) -> None:
    """Chat with a language model on the card. Each line of input is one turn.

    At a terminal, Ctrl-C stops a reply and Ctrl-D ends the chat.
    A model with no chat template continues each line instead.
    """
    from npu.generation.requests import Sampling
    from npu.generation.settings import check_sampling

    sampling: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "stop": tuple(stop or ()),
    }
    check_sampling(Sampling(**sampling), vocabulary=0)  # Now, since loading takes a while.
    with npu.TextGenerator(model, weights, threads) as generator:
        conversation = _Conversation(generator, system, sampling)
        if prompt is not None:
            conversation.answer(prompt)
        elif sys.stdin.isatty():
            _interact(conversation)
        else:
            for line in _piped_lines():
                conversation.answer(line)


class _Conversation:
    def __init__(
        self, generator: "TextGenerator", system: str | None, sampling: dict[str, Any]
    ) -> None:
        self._generator, self._sampling = generator, sampling
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        if not generator.has_chat_template:
            if self._system:
                raise InputError("--system needs a chat template, and this model has none")
            _note("this model has no chat template, so it will continue each text that you give")

    def answer(self, text: str) -> None:
        """Print the reply as it comes. As much of it as was printed is remembered."""
        generator, asked = self._generator, {"role": "user", "content": text}
        tokens = self._fitted(asked) if generator.has_chat_template else generator.encode(text)
        reply = ""
        with closing(generator.generate(tokens, **self._sampling)) as stream:
            try:
                for piece in stream:
                    reply += piece
                    print(_harmless(piece), end="", flush=True)
            finally:
                self._turns += asked, {"role": "assistant", "content": reply}
                print(flush=True)
        if stream.finish_reason == "length" and self._sampling["max_tokens"] is None:
            _note(f"the reply was cut off after {len(stream.tokens)} tokens")

    def _fitted(self, asked: dict[str, str]) -> tuple[int, ...]:
        """The prompt, without as many of the oldest turns as the reply needs room from."""
        generator, context = self._generator, self._generator.context_length
        room = self._sampling["max_tokens"] or int(context * _REPLY_SHARE)
        alone = generator.encode([*self._system, asked])
        if len(alone) + (self._sampling["max_tokens"] or 1) > context:
            return alone  # It will be refused, which must not cost the earlier turns.
        tokens, count = alone, len(self._turns)
        while self._turns:
            with suppress(PromptTooLongError):
                whole = generator.encode([*self._system, *self._turns, asked])
                if len(whole) + room <= context:
                    tokens = whole
                    break
            del self._turns[:2]
        if len(self._turns) < count:
            _note(f"the context of {context} tokens is full, so the oldest turns are forgotten")
        return tokens


def _interact(conversation: _Conversation) -> None:
    if sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` line editing and a history)
    while True:
        try:
            line = input(">>> ")
        except EOFError:
            print()
            return
        except UnicodeDecodeError:
            print(f"error: that line is not {sys.stdin.encoding} text", file=sys.stderr)
            continue
        try:
            if line.strip():
                conversation.answer(line)
        except KeyboardInterrupt:
            pass
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)


def _piped_lines() -> Iterator[str]:
    while data := sys.stdin.buffer.readline(_MAX_LINE_BYTES):
        if len(data) == _MAX_LINE_BYTES:
            raise InputError(f"a line of the input is over {_MAX_LINE_BYTES >> 20} MiB; shorten it")
        try:
            lines = [each.decode("utf-8-sig") for each in data.splitlines()]
        except UnicodeDecodeError:
            raise InputError("the input is not UTF-8 text; save it as UTF-8") from None
        yield from filter(str.strip, lines)


def _harmless(text: str) -> str:
    """With control characters spelt out, but for tabs and line ends, so no terminal obeys them."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))


def _note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)
