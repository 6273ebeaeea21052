"""The exact bytes of a token, which the tokenizers library gives only as lossy text."""

import json
import re
from typing import Any

from tokenizers import Tokenizer

from npu.errors import ModelError, quoted

MAX_TOKEN_BYTES = 4096

# Byte-level BPE writes a visible Latin-1 byte as itself, and the others from U+0100 upwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(x for x in range(0x100) if x not in _VISIBLE)
}
_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")


class TokenBytes:
    """For byte-level BPE, and for SentencePiece's pieces with byte fallback.

    With `strips_first_space`, the space that starts a whole text is the tokeniser's own.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = set(tokenizer.get_added_tokens_decoder())
        self._is_byte_level = self._has_fallback = self.strips_first_space = False
        self._replacements: list[tuple[str, str]] = []
        if tokenizer.decoder is None:
            raise ModelError("the model's tokenizer.json has no decoder, so it cannot write text")
        self._follow(json.loads(tokenizer.decoder.__getstate__()))

    def of(self, token: int) -> bytes:
        if len(data := self._decoded(token)) > MAX_TOKEN_BYTES:
            raise ModelError(f"token {token} of the model has over {MAX_TOKEN_BYTES} bytes of text")
        return data

    def _decoded(self, token: int) -> bytes:
        piece: str = self._tokenizer.id_to_token(token) or ""
        if self._has_fallback and (byte := _FALLBACK.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        for old, new in self._replacements:
            piece = piece.replace(old, new)
        if self._is_byte_level and token not in self._added and _BYTE_OF.keys() >= set(piece):
            return bytes(map(_BYTE_OF.__getitem__, piece))
        return piece.encode()

    def _follow(self, decoder: dict[str, Any]) -> None:
        match decoder:
            case {"type": "Sequence", "decoders": parts}:
                for part in parts:
                    self._follow(part)
            case {"type": "ByteLevel"}:
                self._is_byte_level = True
            case {"type": "ByteFallback"}:
                self._has_fallback = True
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                self._replacements.append((old, new))
            case {"type": "Metaspace", "replacement": old, "prepend_scheme": scheme}:
                self._replacements.append((old, " "))
                self.strips_first_space = scheme != "never"
            case {"type": "Strip", "content": " ", "start": 0 | 1 as count, "stop": 0}:
                self.strips_first_space = bool(count)
            case {"type": "Fuse"}:
                pass
            case _:
                raise ModelError(
                    f"the decoder {quoted(decoder['type'])} of the model's tokenizer.json is not "
                    "supported; only byte-level BPE and SentencePiece tokenisers are"
                )
