import os

import pytest

from npu.cgroups import usable_cores, usable_memory_bytes

V1_FILES = "cpu,cpuacct/pod/cpu.cfs_quota_us", "cpu,cpuacct/pod/cpu.cfs_period_us"


def write_cgroups(root, cgroup, files):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": cgroup}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000"}, 16),
        ("0::/pod/box", {"pod/box/cpu.max": "800000 100000", "pod/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        (
            "3:memory:/\n2:cpu,cpuacct:/pod",
            dict(zip(V1_FILES, ["200000", "100000"], strict=True)),
            2,
        ),
        ("2:cpu,cpuacct:/pod", dict(zip(V1_FILES, ["-1", "100000"], strict=True)), 16),
    ],
)
def test_the_pool_is_sized_by_quota_and_affinity(tmp_path, monkeypatch, cgroup, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    write_cgroups(tmp_path, cgroup, files)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("cgroup", "files", "limit_bytes"),
    [
        ("0::/pod/box", {"pod/box/memory.max": "max"}, 4096 * 4096),
        ("0::/pod/box", {"pod/box/memory.max": "9000", "pod/memory.max": "5000"}, 5000),
        ("3:memory:/pod\n2:cpu:/", {"memory/pod/memory.limit_in_bytes": "7000"}, 7000),
        ("3:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, 4096 * 4096),
    ],
)
def test_memory_is_the_lowest_limit_or_the_hosts(tmp_path, monkeypatch, cgroup, files, limit_bytes):
    monkeypatch.setattr(os, "sysconf", lambda _: 4096)
    write_cgroups(tmp_path, cgroup, files)
    assert usable_memory_bytes(tmp_path) == limit_bytes
