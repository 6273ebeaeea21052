"""The cache's size limit, with daemons that share the folder or are killed in it."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from npu.errors import StorageError
from serving.models.cache.folder import CacheFolder, digest
from serving.models.cache.pins import locked
from serving.models.cache.scratch import Scratch
from serving.models.model_control import ControlMode
from tests.support.serving import models
from tests.support.serving.rig import put_model, running_server

BLOCK = 4096


@pytest.fixture(params=["one file system", "two"])
def cache(request, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    if request.param == "two":
        monkeypatch.setattr(Path, "rename", refuse)
    (cache := CacheFolder(tmp_path / "cache", 4 * BLOCK)).create()
    return cache


def add(cache, name, blocks=1, outdated=()):
    (file := cache.path.parent / str(name)).write_bytes(bytes(blocks * BLOCK))
    return cache.add(file, cache.entry(digest(name)), [digest(each) for each in outdated])


def held(cache, names):
    return "".join(name for name in names if cache.entry(digest(name)).exists())


def test_the_limit_holds_at_every_moment_whoever_writes(cache):
    def add_and_measure(name):
        with suppress(StorageError):
            add(cache, name, blocks=1 + name % 3)
        with locked(cache.path):
            return sum(each.stat().st_size for each in cache.path.iterdir())

    with ThreadPoolExecutor(4) as threads:
        assert 0 < max(threads.map(add_and_measure, range(60))) <= cache.limit_bytes


def test_an_outdated_entry_goes_before_older_ones_and_takes_its_records_along(cache):
    for name in "abc":
        add(cache, name)
    (record := cache.path / f"{digest('c')}.source.record").write_text("x")
    add(cache, "d", outdated="c")
    assert (held(cache, "abcd"), record.exists()) == ("abd", False)


def test_another_user_of_a_shared_folder_may_use_its_files(cache):
    cache.path.chmod(0o777)
    add(cache, "a")
    assert cache.entry(digest("a")).stat().st_mode & 0o777 == 0o666


def test_what_a_daemon_holds_is_kept_until_it_is_killed(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    add(cache, "a", blocks=2)
    (partial := cache.path / ".stc-1.partial").write_bytes(bytes(2 * BLOCK))
    program = (
        "import sys; from serving.models.cache.scratch import Pin, Scratch; "
        "held = Scratch(), *map(Pin, sys.argv[1:]); print(held[0].path, flush=True); input()"
    )
    command = [sys.executable, "-c", program, partial, cache.entry(digest("a"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as daemon:
        scratch = Path(daemon.stdout.readline().decode().strip())
        with pytest.raises(StorageError, match="models in use take 16384"):
            add(cache, "b")
        Scratch()
        assert scratch.exists()
        daemon.kill()
    CacheFolder(cache.path, BLOCK).trim()
    Scratch()
    assert (list(cache.path.iterdir()), scratch.exists()) == ([], False)


@pytest.mark.anyio
async def test_the_next_daemon_evicts_what_was_unloaded_before_what_was_served(tmp_path):
    for name, factor in (("served", 2), ("unloaded", 3)):
        put_model(tmp_path, name, models.times(factor))
    folder = tmp_path / ".cache"
    async with running_server(tmp_path, ControlMode.EXPLICIT) as rig:
        await rig.control.load("served")
        (served,) = folder.iterdir()
        await rig.control.load("unloaded")
        for used_at, entry in enumerate(sorted(folder.iterdir(), key=lambda x: x != served)):
            os.utime(entry, (used_at, used_at))
        await rig.control.unload("unloaded")
    CacheFolder(folder, BLOCK).trim()
    assert list(folder.iterdir()) == [served]
