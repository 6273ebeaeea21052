"""What the sandbox's process runs."""

import json
import os
import pickle
import resource
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from npu.errors import NpuError
from npu.tokenising.chat_template import ChatTemplate
from npu.tokenising.encoder import Encoder
from npu.tokenising.model_files import Files, configured_eos_ids, special_tokens


class Methods:
    def load(self, files: Files) -> None:
        self._files, self._encoder = files, Encoder(files)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._files)

    def describe(self) -> dict[str, Any]:
        """All that detokenising needs. A token's bytes are written as Latin-1."""
        encoder = self._encoder
        eos_id = encoder.id_of(special_tokens(self._files).get("eos_token", ""))
        eos_ids = configured_eos_ids(self._files) | {eos_id}
        ids = encoder.ids()
        return {
            "ids": ids,
            "bytes": [encoder.bytes.of(each).decode("latin-1") for each in ids],
            "strips_first_space": encoder.bytes.strips_first_space,
            "special_ids": [*encoder.special_ids()],
            "eos_ids": [*eos_ids - {None}],
            "has_chat_template": self._template.exists,
        }

    def encode(self, text: str, context_length: int | None) -> list[int]:
        return self._encoder.encode(text, context_length, add_special_tokens=True)

    def encode_chat(self, variables: str, context_length: int | None) -> list[int]:
        """Only the template writes special tokens: none is added, and a message's are text."""
        markup = self._encoder.markup
        with markup.reading(self._template.render(variables, markup.quoted)) as (text, originals):
            ids = self._encoder.encode(text, context_length, add_special_tokens=False)
        return [originals.get(each, each) for each in ids] if originals else ids

    def describe_batches(self, lower: bool) -> dict[str, Any]:
        encoder = self._encoder
        encoder.prepare_for_batches(self._files, lower)
        named = encoder.id_of(special_tokens(self._files).get("pad_token", ""))
        return {
            "vocabulary": max(encoder.ids(), default=-1) + 1,
            "special_ids": [*encoder.special_ids()],
            "padding_id": (encoder.padding or {}).get("pad_id") if named is None else named,
            "truncation_side": (encoder.truncation or {}).get("direction", "right"),
            "around_text": encoder.encode("", None, add_special_tokens=True),
            "added_to_pair": encoder.added_to_pair(),
        }

    def encode_batch(
        self, texts: Sequence[Sequence[str]], max_tokens: int, cut: str | None, lower: bool
    ) -> list[tuple[list[int], list[int]] | None]:
        self._encoder.prepare_for_batches(self._files, lower)  # The process may be a new one.
        return [self._encoder.encode_one(each, max_tokens, cut) for each in texts]


def _serve(memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(OSError):  # If memory runs out, the kernel is to spare its owner.
        Path("/proc/self/oom_score_adj").write_text("1000")
    methods = Methods()
    try:
        while True:
            cpu_s, method, *arguments = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, cpu_s)  # Its signal ends the process.
            try:
                reply = ["", getattr(methods, method)(*arguments)]
            except NpuError as error:
                reply = [type(error).__name__, str(error)]
            print(json.dumps(reply), flush=True)
    except EOFError:
        return
    except MemoryError:
        os.abort()  # As the tokenizers library does.


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
