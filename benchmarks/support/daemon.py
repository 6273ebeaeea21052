"""What the serving benchmarks share: a daemon, a client that keeps it busy, and what it uses."""

import os
import queue
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.support.answers import relative_error
from npu.hardware.state.node import create_cards
from tests.support.daemons import serve, triton_inputs

CONCURRENCY = 16
TOLERANCE = 1e-4
TIMEOUT_S = 60


@contextmanager
def repository_of(**models):
    """A folder in Triton's layout, from the bytes of each model's ONNX file."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in models.items():
            version = Path(folder, name, "1")
            version.mkdir(parents=True)
            (version / "model.onnx").write_bytes(content)
        yield folder


@contextmanager
def own_daemon(*arguments, **options):
    """`stc serve` on a card of its own."""
    with tempfile.TemporaryDirectory() as state_dir:
        create_cards(Path(state_dir), 1)
        with serve(*arguments, STC_STATE_DIR=state_dir, **options) as daemon:
            yield daemon


def daemon_of(repository, *flags, **options):
    return own_daemon("--model-repository", repository, *flags, **options)


def check(result, expected):
    for name, tensor in expected.items():
        found = result.as_numpy(name)
        assert found.shape == tensor.shape, f"{name} has the shape {found.shape}"
        error = relative_error(found, tensor)
        assert error < TOLERANCE, f"{name} is off by {error:.1e}"


def keep_busy(client, model, feeds, expected, requests):
    """Send one request for each item of `requests`, CONCURRENCY at a time. Gives their number."""
    inputs, replies = triton_inputs(feeds), queue.SimpleQueue()

    def receive():
        result, error = replies.get()
        if error:
            raise error
        check(result, expected)

    def on_reply(result, error):
        replies.put((result, error))

    sent = 0
    for _ in requests:
        if sent >= CONCURRENCY:
            receive()
        client.async_infer(model, inputs, on_reply, client_timeout=TIMEOUT_S)
        sent += 1
    for _ in range(min(sent, CONCURRENCY)):
        receive()
    return sent


def cpu_s(pid):
    """User and system time of a process and all its descendants, ended ones too."""
    ticks = sum(int(field) for stat in _family_stats(pid).values() for field in stat[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def resident_mib(pid):
    """Of a process and all its descendants."""
    pages = sum(int(stat[21]) for stat in _family_stats(pid).values())
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def descendants(pid):
    return list(_family_stats(pid))[1:]


def _family_stats(pid):
    """By id, the fields after the name in /proc/PID/stat, for a process and each descendant."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            stats[path.name] = (path / "stat").read_text().rpartition(")")[2].split()
    family = [str(pid)]
    for parent in family:
        family += [child for child, stat in stats.items() if stat[1] == parent]
    return {int(member): stats[member] for member in family}
