"""Makes text of a stream of tokens' bytes, at a cost that does not grow with the text."""

import codecs
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokeniser:
    """It holds back part of a character, and text that may be the start of a stop string.

    The text ends before the first stop string to be completed.
    """

    def __init__(self, stop: Sequence[str] = (), strips_first_space: bool = False) -> None:
        self.has_stopped = False
        self._stop, self._strips_space = stop, strips_first_space
        self._utf8 = _Utf8Decoder("replace")
        self._held = ""

    def add(self, data: bytes, *, may_stop: bool = True, is_last: bool = False) -> str:
        """The text that is now certain. Without `may_stop`, a stop string ending here is text."""
        if self._strips_space and data:
            data, self._strips_space = data.removeprefix(b" "), False
        text = self._held + self._utf8.decode(data, is_last)
        if not self._stop:
            return text
        if may_stop and (start := self._first_stop(text)) is not None:
            self.has_stopped = True
            return text[:start]
        certain = len(text) if is_last else min(_partial_start(text, x) for x in self._stop)
        self._held = text[certain:]
        return text[:certain]

    def _first_stop(self, text: str) -> int | None:
        starts = ((text.find(x, max(len(self._held) - len(x) + 1, 0)), len(x)) for x in self._stop)
        found = [(start + length, start) for start, length in starts if start >= 0]
        return min(found)[1] if found else None


def _partial_start(text: str, stop: str) -> int:
    """Where the longest end of the text that is a proper prefix of `stop` starts."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
