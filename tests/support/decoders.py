"""Decoders that misbehave on request, for the pool's processes to import."""

import os
import signal
from pathlib import Path

import numpy as np


def repeat(data, reserve, times, reserved_times=None):
    reserve(len(data) * (reserved_times or times), 0)
    return np.tile(np.frombuffer(data, np.uint8), times)


def process_id(data, reserve):
    return os.getpid()


def spin(data, reserve):
    """`data` is the path of a file, to which it adds its process id."""
    with Path(data.decode()).open("a") as file:
        print(os.getpid(), file=file)
    while True:
        pass


def wait_for_writer(data, reserve):
    Path(data.decode()).read_bytes()


def signal_itself(data, reserve, name):
    os.kill(os.getpid(), getattr(signal, name))
