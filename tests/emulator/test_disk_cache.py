"""The disk cache of machine code. Decorating a generator again stands for a new process."""

import ctypes
import os
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import npu
from npu.emulator.jit.llvm import disk_cache
from npu.emulator.jit.llvm.code import Code
from npu.emulator.jit.llvm.disk_cache import FOLDER_VARIABLE, cached_kernel
from npu.emulator.jit.llvm.target import MachineCode, host_target, load

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def compiles(number=7, target=None):
    """Whether a new process has to compile the kernel that returns `number`. It must work."""
    made = []

    @cached_kernel
    def constant(target, number):
        made.append(number)
        return Code(target, "constant", 0).finish(number)

    code = constant(target or host_target(), number)
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(load(code))() == number
    return bool(made)


def test_a_kernel_is_compiled_once_for_each_form_cpu_and_toolchain(monkeypatch):
    host = host_target()
    fewer = replace(host, features=host.features - {"aes", "crc"})
    for case in ((7, host), (8, host), (7, fewer), (7, replace(host, cpu=""))):
        assert [compiles(*case), compiles(*case)] == [True, False]
    monkeypatch.setattr(disk_cache, "TOOLCHAIN", "a later one")
    assert compiles()


def test_generators_and_named_arguments_are_told_apart():
    def one(target, extra=b""):
        return MachineCode("one", extra)

    def other(target, extra=b""):
        return MachineCode("other", extra)

    for generate, named in [(one, {}), (other, {}), (one, {"extra": b"\n\0"})] * 2:
        assert cached_kernel(generate)(host_target(), **named) == generate(host_target(), **named)


def test_processes_share_entries_until_the_source_is_edited(folder, tmp_path):
    shutil.copytree(Path(npu.__file__).parent, tmp_path / "npu")
    script = (
        "from npu.emulator.jit import dispatcher\n"
        "from npu.emulator.jit.llvm import target\n"
        "dispatcher.dispatcher(target.host_target())"
    )

    def entries_after_a_run(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
        return {(path.name, path.stat().st_ino) for path in folder.iterdir()}

    first = entries_after_a_run("1")
    assert entries_after_a_run("2") == first
    with (tmp_path / "npu/isa/dtypes.py").open("a") as source:
        source.write("# Edited.\n")
    assert entries_after_a_run("1") > first


def test_a_damaged_entry_is_replaced(folder):
    compiles(8)
    (other,) = folder.iterdir()
    compiles()
    (entry,) = set(folder.iterdir()) - {other}
    good = entry.read_bytes()
    flipped = [good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :] for i in (0, 33, len(good) // 2)]
    for damaged in (b"", good[:32], good[:-1], good + b"\0", other.read_bytes(), *flipped):
        entry.write_bytes(damaged)
        assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize(
    "expose",
    [
        lambda path: path.chmod(0o720),
        lambda path: path.chmod(0o702),
        pytest.param(lambda path: os.chown(path, 65534, -1), marks=as_root),
    ],
    ids=["group", "others", "owner"],
)
def test_nothing_is_loaded_that_another_user_could_have_written(folder, expose):
    compiles()
    (entry,) = folder.iterdir()
    expose(entry)
    assert [compiles(), compiles()] == [True, False]
    expose(folder)
    assert [compiles(), compiles(8)] == [True, True]
    assert list(folder.iterdir()) == [entry]


def test_a_link_or_a_pipe_is_no_entry(folder, tmp_path):
    compiles()
    (entry,) = folder.iterdir()
    entry.symlink_to(entry.rename(tmp_path / "elsewhere"))
    assert compiles()
    entry.unlink()
    os.mkfifo(entry, 0o600)
    assert [compiles(), compiles()] == [True, False]


def test_a_generous_umask_does_not_disable_it():
    before = os.umask(0)
    try:
        assert [compiles(), compiles()] == [True, False]
    finally:
        os.umask(before)


def test_a_folder_that_takes_no_more_is_still_read(folder):
    compiles()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        results = [compiles(), compiles(8), compiles(8)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert results == [False, True, True]
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    ("environment", "place"),
    [
        ({"HOME": "{}"}, ".cache/stream-npu/kernels"),
        ({"HOME": "{}", "XDG_CACHE_HOME": "{}/xdg"}, "xdg/stream-npu/kernels"),
        ({"HOME": "{}", "XDG_CACHE_HOME": "relative"}, ".cache/stream-npu/kernels"),
        ({"HOME": "{}", FOLDER_VARIABLE: "{}/moved"}, "moved"),
        ({"HOME": "{}", FOLDER_VARIABLE: "off"}, None),
        ({"HOME": "/dev/null"}, None),
        ({}, None),
    ],
)
def test_the_environment_chooses_the_folder(tmp_path, monkeypatch, environment, place):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)  # The user has no home but HOME.
    for name in ("HOME", "XDG_CACHE_HOME", FOLDER_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value.format(tmp_path))
    assert [compiles(), compiles()] == [True, place is None]
    used = [str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("*.kernel")]
    assert used == ([place] if place else [])


def filler(target, number):
    return MachineCode(f"filler_{number}", bytes([number % 256]) * 8000)


def test_the_least_recently_used_entries_go_and_nothing_else(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 50_000)
    monkeypatch.setattr(disk_cache, "_WRITES_PER_EVICTION", 1)
    compiles()
    (folder / "notes.txt").write_text("Not ours.")
    for number in range(20):
        for path in folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert not compiles()
        cached_kernel(filler)(host_target(), number)
    assert 40_000 < sum(path.stat().st_size for path in folder.iterdir()) < 60_000
    assert (folder / "notes.txt").exists()


def test_readers_writers_and_evictions_may_race(monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 30_000)
    monkeypatch.setattr(disk_cache, "_WRITES_PER_EVICTION", 1)
    numbers, host = [number // 2 % 5 for number in range(400)], host_target()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda number: cached_kernel(filler)(host, number), numbers))
    assert found == [filler(host, number) for number in numbers]
