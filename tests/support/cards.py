"""Cards in a temporary folder, and other processes that hold them."""

import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from dataclasses import replace

from npu.hardware.ids import ClusterId
from npu.hardware.spec import KIB, MIB, STCP920
from npu.hardware.state.node import create_cards, read_cluster
from npu.hardware.state.usage import read_usage

SMALL_CARD = replace(STCP920, ddr_bytes=100 * MIB)
TINY_CARD = replace(
    STCP920, llb_bytes=256 * KIB, l1_data_bytes=8 * KIB, l1_weight_bytes=4 * KIB, im_bytes=2 * KIB
)
# On this one, even small tensors are worth keeping in L1.
SLOW_LLB_CARD = replace(TINY_CARD, llb_bytes_per_cycle=1, ddr_gb_per_s=1)
# Small tensors spill from its LLB too, but they take far fewer tiles.
SMALL_LLB_CARD = replace(
    SLOW_LLB_CARD,
    npcs_per_cluster=2,
    l1_data_bytes=64 * KIB,
    l1_weight_bytes=32 * KIB,
    im_bytes=32 * KIB,
)
ONE_RUN = {"busy_ns": 1000, "instructions": 10, "macs": 200, "ddr_bytes": 30}
EVERY_ENGINE_BUSY = dict.fromkeys(
    ("cycles", "mme_cycles", "vme_cycles", "mte_cycles", "dma_in_cycles"), 800
)

_PRELUDE = f"""
import os, sys
from npu.hardware.access.holder import held_clusters
from npu.hardware.state.slots import Counters
from npu.hardware.spec import MIB
ONE_RUN = {ONE_RUN}
"""


def make_cards(state_dir, count=1):
    """Make cards with 100 MiB a cluster, and return the environment that shows them."""
    create_cards(state_dir, count, SMALL_CARD)
    return {"STC_STATE_DIR": str(state_dir)}


def first_cluster(state_dir):
    return read_cluster(state_dir, ClusterId(0, 0))


def usage(state_dir):
    return read_usage(first_cluster(state_dir), time.time_ns())


def python_command(script):
    return [sys.executable, "-B", "-u", "-c", _PRELUDE + textwrap.dedent(script)]


def run_python(environ, script):
    """Run a script to its end, and return what it printed."""
    result = subprocess.run(python_command(script), env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@contextmanager
def other_process(environ, script):
    """Run a script, and keep its process alive for the block."""
    command = python_command(textwrap.dedent(script) + "\nprint('done'); sys.stdin.read()")
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=environ, stdin=pipe, stdout=pipe, text=True) as process:
        assert process.stdout.readline() == "done\n"
        yield process
