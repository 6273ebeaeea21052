"""What the daemon, each kind of its child processes and the card use, and whether that grows."""

import re
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

# The share of a run in which workers are harmed. A new one would hide the growth of the last.
HARMING_SHARE = 3 / 5
# What the command line of each kind of child process has in it.
CHILDREN = {"compiler": b"compiling", "decoder": b"decoding", "tokeniser": b"tokenising.worker"}
_OF_A_CHILD = {"memory, MiB": 8, "threads": 0, "descriptors": 0, "mappings": 40}
# How much each may rise after warm-up. Pools start threads late, and connections come and go.
ALLOWANCES = {
    "daemon memory, MiB": 8,
    "daemon threads": 2,
    "daemon descriptors": 3,
    "daemon mappings": 40,
    **{f"{kind}s": 1 for kind in CHILDREN},
    **{f"{kind} {name}": rise for kind in CHILDREN for name, rise in _OF_A_CHILD.items()},
    "card DDR, MiB": 2,
}
# Each is mapped once, on first use. Pillow's make 70 mappings, whenever a worker meets its first
# image model, which may be at any time.
_LIBRARY = re.compile(rb"\.so(\.[\d.]+)?$")


class Trend(NamedTuple):
    """`medians` are of each fifth of a run. The first two are its warm-up.

    Workers are replaced during the first three, so theirs ends a fifth later.
    """

    name: str
    medians: list[float]
    peak: float

    @property
    def is_flat(self):
        settled = self.medians[3 if self.name.split()[0] in CHILDREN else 2]
        return self.medians[-1] - settled <= ALLOWANCES[self.name]


def trends(samples):
    fifths = [samples[n * len(samples) // 5 : (n + 1) * len(samples) // 5] for n in range(5)]
    return [
        Trend(
            name,
            [median(sample[name] for sample in fifth) for fifth in fifths],
            max(sample[name] for sample in samples),
        )
        for name in samples[0]
    ]


def sample(pid, card):
    """Of each kind of child, which may end when it is idle, the one that uses most."""
    found = {f"daemon {name}": value for name, value in use_of(pid).items()}
    for kind, purpose in CHILDREN.items():
        uses = []
        for child in workers_of(pid, purpose):
            with suppress(OSError, KeyError):  # It has ended.
                uses.append(use_of(child))
        found[f"{kind}s"] = len(uses)
        found |= {f"{kind} {x}": max((each[x] for each in uses), default=0) for x in _OF_A_CHILD}
    return found | {"card DDR, MiB": card.used_bytes() / 2**20}


def use_of(pid):
    folder = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    return {
        "memory, MiB": sum(int(status[key].split()[0]) for key in ("RssAnon", "VmSwap")) / 1024,
        "threads": int(status["Threads"]),
        "descriptors": len(list((folder / "fd").iterdir())),
        "mappings": sum(
            not _LIBRARY.search(x) for x in (folder / "maps").read_bytes().splitlines()
        ),
    }


def workers_of(pid, purpose=b"compiling"):
    """Its children that have this purpose."""
    pids = (int(each.name) for each in Path("/proc").glob("[0-9]*"))
    children = (each for each in pids if _stat(each)[1:2] == [str(pid)])
    return [each for each in children if purpose in _read(each, "cmdline")]


def is_asleep(pid):
    return _stat(pid)[:1] == ["S"]


def _stat(pid):
    """The fields after the program's name, or none if it has gone."""
    return _read(pid, "stat").rpartition(b")")[2].decode().split()


def _read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""
