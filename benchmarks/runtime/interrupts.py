"""How soon Ctrl-C returns control to a Python program, whatever the library is doing.

The signal comes from this process, as a terminal's does, so the child's interpreter lock cannot
delay its sending. Python discards a KeyboardInterrupt that is raised in a finalizer, so a signal
with no effect is repeated, and the delay counts from the first.
"""

import signal
import subprocess
import sys
import time
from functools import partial
from select import select
from statistics import median

import numpy as np

import npu
from benchmarks.support.cases import BERT, MINILM, RESNET, photographs
from benchmarks.support.tables import bar, table
from tests.support.serving.models import model

SIGNALS, SEED = 10, 0
REPEAT_AFTER_S = 2
ENDLESS_LOOP = """
loop (int64 n, float[64] x) => (float[64] y) {
    yes = Constant <value = bool {1}> ()
    y = Loop (n, yes, x) <body = body (int64 i, bool go, float[64] a) => (bool on, float[64] b) {
        b = Sin (a)
        largest = ReduceMax <keepdims = 0> (b)
        two = Constant <value = float {2}> ()
        on = Less (largest, two)
    }>
}
"""


def running(source, feeds, **options):
    return partial(npu.InferenceSession(source, **options).run, None, feeds)


def paragraphs(count):
    return {name: np.tile(x, (count, 4)) for name, x in MINILM.feeds.items()}


def loop_feeds():
    return {"n": np.array(10**12), "x": np.ones(64, np.float32)}


# Each makes the call that is interrupted. A signal comes within so many seconds of its start.
ACTIVITIES = {
    "Running MiniLM, 64 x 512": (lambda: running(MINILM.path, paragraphs(64)), 2),
    "The same on four NPC clusters": (lambda: running(MINILM.path, paragraphs(64), clusters=4), 2),
    "Running ResNet-50, 32 images": (lambda: running(RESNET.path, photographs(32)), 1),
    "An endless `Loop`": (lambda: running(model(ENDLESS_LOOP), loop_feeds()), 1),
    "Loading BERT-base": (lambda: partial(npu.InferenceSession, BERT.path), 3),
}


def be_interrupted(title):
    """The child. It prints a line as it starts, and the time at which it caught each signal."""
    # A shell's background job inherits SIGINT as ignored, and would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    call = ACTIVITIES[title][0]()
    for _ in sys.stdin:
        try:
            print(flush=True)
            while True:
                call()
        except KeyboardInterrupt:
            print(time.monotonic(), flush=True)


def delays_ms(title, rng):
    command = [sys.executable, "-m", __spec__.name, title]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        for _ in range(SIGNALS):
            print(file=child.stdin, flush=True)
            assert child.stdout.readline(), f"the child ended with status {child.wait()}"
            time.sleep(rng.uniform(0.05, 1) * ACTIVITIES[title][1])
            sent = time.monotonic()
            child.send_signal(signal.SIGINT)
            while not select([child.stdout], [], [], REPEAT_AFTER_S)[0]:
                child.send_signal(signal.SIGINT)
            yield (float(child.stdout.readline()) - sent) * 1e3


def row(title, rng):
    delays = list(delays_ms(title, rng))
    slowest = max(delays)
    return [title, f"{median(delays):.0f}", f"{slowest:.0f}", bar("At most 200", slowest <= 200)]


def main():
    rng = np.random.default_rng(SEED)
    headings = ["Ctrl-C while", "Median, ms", f"Slowest of {SIGNALS}, ms", "Bar"]
    table(headings, (row(title, rng) for title in ACTIVITIES))


if __name__ == "__main__":
    be_interrupted(sys.argv[1]) if sys.argv[1:] else main()
