import os
import threading

import pytest

from npu.runtime.device.threads import run_on_threads, usable_cores

V1_FILES = "cpu,cpuacct/pod/cpu.cfs_quota_us", "cpu,cpuacct/pod/cpu.cfs_period_us"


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
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def test_the_caller_leads_and_helpers_join_it():
    meeting, leaders = threading.Barrier(3), {}

    def work(leads):
        leaders[threading.current_thread()] = leads
        meeting.wait(60)

    run_on_threads(3, work)
    assert [thread for thread, leads in leaders.items() if leads] == [threading.current_thread()]
    assert len(leaders) == 3
