"""A model's chat template, which is untrusted code, and so is rendered in another process."""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from npu.errors import InputError, ModelError, WorkerError, plain, quoted
from npu.forks import fork_safe
from npu.generation.text.model_files import Files, file_text, json_object, special_tokens

MAX_RENDER_CPU_S = 2
MAX_RENDER_BYTES = 256 << 20

Messages = Sequence[Mapping[str, Any]]


class ChatTemplate:
    """Thread-safe. Its process starts at the first use, and ends with this object."""

    def __init__(self, files: Files) -> None:
        self._sources, self._special_tokens = _sources(files), special_tokens(files)
        self.exists = "default" in self._sources
        self._lock = fork_safe(threading.Lock())
        self._worker: _Worker | None = None

    def render(
        self,
        messages: Messages,
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
        max_characters: int,
    ) -> str:
        """A text of more than `max_characters` is cut just after them."""
        if not self.exists:
            raise InputError(
                "the model has no chat template, so it cannot take messages; give it a plain "
                "prompt to continue, or use its instruction-tuned version"
            )
        if "messages" in variables:
            raise InputError('chat_template_kwargs cannot set "messages"')
        variables = {
            **self._special_tokens,
            "tools": None,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
            **variables,
            "messages": _without_nulls(messages),
        }
        has_tools = variables["tools"] is not None and "tool_use" in self._sources
        source = self._sources["tool_use" if has_tools else "default"]
        try:
            request = json.dumps([source, variables, max_characters])
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"a chat template takes only what JSON can hold: {error}") from None
        outcome, text = self._ask(request)
        if outcome == "invalid":
            raise ModelError(f"the model's chat template is not valid Jinja: {plain(text)}")
        if outcome == "failed":
            raise InputError(f"the model's chat template refused these messages: {quoted(text)}")
        if outcome != "text":
            raise InputError(
                f"the model's chat template needs more than {MAX_RENDER_CPU_S} s or "
                f"{MAX_RENDER_BYTES >> 20} MiB for these messages"
            )
        return text

    def _ask(self, request: str) -> tuple[str, str]:
        with self._lock:
            # It is put back only after a whole exchange, which Ctrl-C or a fork may cut short.
            worker, self._worker = self._worker, None
            if worker is None or not worker.is_usable():
                worker = _Worker()
            try:
                reply = worker.ask(request)
            except BaseException:
                worker.stop()
                raise
            self._worker = worker
            return reply


class _Worker:
    def __init__(self) -> None:
        script = Path(__file__).with_name("template_worker.py")
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(MAX_RENDER_CPU_S), str(MAX_RENDER_BYTES)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            raise WorkerError(f"cannot start the chat template's process: {error}") from None
        self._owner = os.getpid()
        self.stop = weakref.finalize(self, _stop, self._process, self._owner)

    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def ask(self, request: str) -> tuple[str, str]:
        process = self._process
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(request.encode() + b"\n")
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            outcome, text = json.loads(line)
            return outcome, text
        if process.wait() == -signal.SIGPROF:
            return "time", ""
        raise WorkerError(f"the chat template's process ended with status {process.returncode}")


def _stop(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if owner == os.getpid():
        with suppress(BrokenPipeError), process:
            process.kill()
        process.wait()


def _sources(files: Files) -> dict[str, str]:
    """The model's templates, by name."""
    if "chat_template.jinja" in files:
        return {"default": file_text(files, "chat_template.jinja")}
    found = json_object(files, "tokenizer_config.json").get("chat_template") or {}
    if isinstance(found, str):
        return {"default": found}
    if isinstance(found, list) and all(isinstance(each, dict) for each in found):
        found = {str(each.get("name")): each.get("template") for each in found}
    if not isinstance(found, dict) or not all(isinstance(x, str) for x in found.values()):
        raise ModelError(
            "chat_template in the model's tokenizer_config.json must be a template, or a list of "
            "named ones"
        )
    return found


def _without_nulls(messages: Messages) -> list[dict[str, Any]]:
    """Templates expect a missing key where OpenAI's clients send null."""
    if not messages or not all(isinstance(x, Mapping) and "role" in x for x in messages):
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    return [{key: value for key, value in x.items() if value is not None} for x in messages]
