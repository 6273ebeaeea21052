"""What goes through a worker's pipe: pickles, whose large arrays follow them without a copy."""

import mmap
import os
import pickle
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

_LARGE_BYTES = 1 << 20


class Question(NamedTuple):
    """What a worker sends in the middle of a call. It waits for None, or an error to raise."""

    arguments: tuple[Any, ...]


def send(pipe: Connection, value: object) -> None:
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _LARGE_BYTES:
            large.append(buffer.raw())
        return not is_large

    pickled = pickle.dumps(value, protocol=5, buffer_callback=is_small)
    pipe.send((pickled, [each.nbytes for each in large]))
    for unsent in large:
        while unsent:
            unsent = unsent[os.write(pipe.fileno(), unsent) :]


def receive(pipe: Connection) -> Any:
    pickled, sizes = pipe.recv()
    return pickle.loads(pickled, buffers=[_read(pipe, size) for size in sizes])


def _read(pipe: Connection, size_bytes: int) -> mmap.mmap:
    buffer = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    unread = memoryview(buffer)
    while unread:
        if not (count := os.readv(pipe.fileno(), [unread])):
            raise EOFError
        unread = unread[count:]
    return buffer
