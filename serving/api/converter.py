"""Takes long conversions of bodies off the event loop."""

import asyncio
import io
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

import numpy as np

from npu.cancellation import Cancellation, current_cancellation
from serving.core.tensors import Buffer, slices

# Below these, the work takes about as long as handing it to a thread.
INLINE_TEXT_BYTES = 32 * 1024
INLINE_VALUES = 2048
INLINE_COPY_BYTES = 2 * 1024 * 1024

# A thread that lets go of the GIL only for moments, as numpy does, never has to hand it over.
_WORK_S, _PAUSE_S = 0.002, 0.0001

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class Converter:
    """One thread, as more would only contend for the GIL, with each other and the event loop."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        # In the executor's own queue, a cancelled conversion would keep its body until its turn.
        self._turn = asyncio.Lock()

    async def run(
        self, is_long: bool, convert: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """A long one must work in `steps`: a thread that holds the GIL stalls the loop too."""
        if not is_long:
            return convert(*arguments)
        cancellation = Cancellation()

        def work() -> _Result:
            with cancellation.scope():
                return convert(*arguments)

        async with self._turn:
            try:
                return await asyncio.get_running_loop().run_in_executor(self._thread, work)
            finally:
                cancellation.cancel()

    def close(self) -> None:
        self._thread.shutdown(wait=False)


def steps(pieces: Iterable[_Result]) -> Iterator[_Result]:
    """The pieces of a conversion, with pauses for the event loop, while its caller waits for it."""
    cancellation, pause_at_s = current_cancellation(), time.monotonic() + _WORK_S
    for piece in pieces:
        if cancellation and time.monotonic() >= pause_at_s:
            cancellation.check()
            time.sleep(_PAUSE_S)
            pause_at_s = time.monotonic() + _WORK_S
        yield piece


def joined(parts: Sequence[Buffer]) -> bytes:
    """Unlike `bytes.join`, it lets go of the GIL while it copies much."""
    if (size_bytes := sum(map(len, parts))) <= INLINE_COPY_BYTES:
        return b"".join(parts)
    result, position = io.BytesIO(bytes(size_bytes)), 0
    for piece in steps(slices(parts, 8 * INLINE_COPY_BYTES)):
        np.frombuffer(result.getbuffer(), np.uint8, len(piece), position)[:] = piece
        position += len(piece)
    return result.getvalue()
