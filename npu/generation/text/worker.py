"""What the sandbox's process runs."""

import json
import os
import pickle
import resource
import signal
import sys
from typing import Any

from npu.errors import NpuError
from npu.generation.text.chat_template import ChatTemplate
from npu.generation.text.encoder import Encoder
from npu.generation.text.model_files import Files, configured_eos_ids, special_tokens


class Methods:
    def load(self, files: Files) -> None:
        self._files, self._encoder, self._template = files, Encoder(files), ChatTemplate(files)

    def describe(self) -> dict[str, Any]:
        """All that detokenising needs. A token's bytes are written as Latin-1."""
        encoder = self._encoder
        named = {x: encoder.id_of(text) for x, text in special_tokens(self._files).items()}
        eos_ids = configured_eos_ids(self._files) | {named.get("eos_token")}
        ids = encoder.ids()
        return {
            "ids": ids,
            "bytes": [encoder.bytes.of(each).decode("latin-1") for each in ids],
            "strips_first_space": encoder.bytes.strips_first_space,
            "special_ids": [*(encoder.special_ids() | {*named.values()}) - {None}],
            "eos_ids": [*eos_ids - {None}],
            "has_chat_template": self._template.exists,
        }

    def encode(self, text: str, context_length: int | None) -> list[int]:
        return self._encoder.encode(text, context_length, add_special_tokens=True)

    def encode_chat(self, variables: str, context_length: int | None) -> list[int]:
        """The template writes every special token itself, so none is added."""
        text = self._template.render(variables)
        return self._encoder.encode(text, context_length, add_special_tokens=False)


def _serve(memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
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
