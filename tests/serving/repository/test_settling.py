"""Files that are being written, replaced or remounted never give a caller a wrong answer."""

import asyncio
import errno
import os
import shutil
import time
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from npu.errors import ModelError
from npu.runtime.loading.checksum import HashedModel
from serving.errors import UnavailableModelError, UnsettledError
from serving.models.model_control import ControlMode
from serving.repository.arguments import spec_of_argument
from serving.repository.folder import Repository
from serving.repository.settling import Snapshot
from tests.support.serving import models
from tests.support.serving.rig import put_model, running_server, until

pytestmark = pytest.mark.anyio

LENGTH = 4
ONES = np.ones(LENGTH, np.float32)
SETTLE_S = 0.5


def preallocate(folder):
    """A valid model, which gives zeros until its weights are filled in."""
    graph = f"m (float[{LENGTH}] x) => (float[{LENGTH}] y) {{ y = Mul (x, w) }}"
    folder.mkdir(parents=True)
    options = {"save_as_external_data": True, "location": "w", "size_threshold": 0}
    onnx.save(models.model(graph, w=0 * ONES), folder / "model.onnx", **options)
    return folder / "w"


def fill(weights, count=LENGTH):
    with weights.open("r+b") as file:
        file.write(ONES[:count].tobytes())


@pytest.fixture
def clock(monkeypatch):
    """The one that settling reads, stopped: however slow the test is, no file grows old."""
    stopped = SimpleNamespace(time=lambda: 0, monotonic=lambda: 0)
    monkeypatch.setattr("serving.repository.settling.time", stopped)
    return stopped


def fill_during_waits(monkeypatch, weights, *counts):
    """Each wait for the files to settle meets the next write, whose timer is due first."""
    pending, settle = list(counts), Snapshot.settle

    async def written_meanwhile(snapshot, settle_s):
        if pending:
            asyncio.get_running_loop().call_later(settle_s / 5, fill, weights, pending.pop(0))
        await settle(snapshot, settle_s)

    monkeypatch.setattr(Snapshot, "settle", written_meanwhile)


async def answer(rig, name="m"):
    return (await rig.infer(name, {"x": ONES}))["y"].tolist()


@asynccontextmanager
async def polling(root, settle_s):
    """Gives the rig, and a function that waits for n more looks at the repository."""
    async with running_server(root, ControlMode.POLL, settle_s=settle_s) as rig:
        count, names = 0, Repository.names

        def counted(repository):
            nonlocal count
            count += 1
            return names(repository)

        async def looks(n):
            goal = count + n
            await until(lambda: count > goal)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Repository, "names", counted)
            task = asyncio.create_task(rig.control.poll_repository())
            yield rig, looks
            task.cancel()


async def test_polling_serves_the_old_version_while_the_new_one_is_filled(root, clock):
    put_model(root, "m", models.times(2, LENGTH))
    async with polling(root, SETTLE_S) as (rig, looks):
        weights = preallocate(root / "m/2")
        for count in range(1, LENGTH + 1):
            await looks(3)
            assert await answer(rig) == [2] * LENGTH
            fill(weights, count)
        clock.monotonic = time.monotonic
        await until(lambda: rig.registry.find("m", "").version == "2")
        assert await answer(rig) == [1] * LENGTH


async def test_a_model_is_unloaded_only_once_its_absence_has_settled(root, tmp_path, clock):
    put_model(root, "m", models.times(2, LENGTH))
    async with polling(root, SETTLE_S) as (rig, looks):
        served = rig.registry.find("m", "")
        await looks(2)
        (root / "m").rename(tmp_path / "away")
        await looks(3)
        (tmp_path / "away").rename(root / "m")
        await looks(2)
        assert rig.registry.find("m", "") is served
        shutil.rmtree(root / "m")
        clock.monotonic = time.monotonic
        await until(lambda: "m" not in rig.registry)


async def test_a_repository_that_cannot_be_read_unloads_nothing(root, monkeypatch):
    def failing(path, stat=os.stat, **options):
        if Path(path).is_relative_to(root / "m"):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return stat(path, **options)

    put_model(root, "m", models.times(2, LENGTH))
    async with polling(root, 0) as (rig, looks):
        monkeypatch.setattr(os, "stat", failing)
        await looks(5)
        assert await answer(rig) == [2] * LENGTH


async def load(root, how, settle_s):
    """The first answer of the model in `root`, loaded in one of the ways that can wait for it."""
    mode = ControlMode.EXPLICIT if how == "argument" else ControlMode(how)
    async with running_server(root, mode, settle_s=settle_s) as rig:
        if how == "argument":
            await rig.registry.apply(spec_of_argument(str(root / "m/1/model.onnx")))
        elif how == "explicit":
            await rig.control.load("m")
        return await answer(rig, "model" if how == "argument" else "m")


each_way = pytest.mark.parametrize("how", ["none", "poll", "explicit", "argument"])


@each_way
@pytest.mark.slow
async def test_a_load_waits_for_weights_that_are_being_filled(root, how, monkeypatch, clock):
    fill_during_waits(monkeypatch, preallocate(root / "m/1"), 1, LENGTH)
    assert await load(root, how, SETTLE_S) == [1] * LENGTH


@each_way
@pytest.mark.parametrize("is_truncated", [False, True])
async def test_files_that_change_while_they_are_read_are_read_again(
    root, how, is_truncated, monkeypatch
):
    weights, read = preallocate(root / "m/1"), HashedModel.read

    def overwritten_meanwhile(path):
        monkeypatch.setattr(HashedModel, "read", read)
        try:
            weights.write_bytes(b"" if is_truncated else bytes(ONES.nbytes))
            return read(path)
        finally:
            fill(weights)

    monkeypatch.setattr(HashedModel, "read", overwritten_meanwhile)
    assert await load(root, how, 0.05) == [1] * LENGTH


async def test_a_request_for_a_model_that_is_being_written_is_told_to_retry(
    root, monkeypatch, clock
):
    weights = preallocate(root / "m/1")
    async with running_server(root, ControlMode.ON_DEMAND, settle_s=SETTLE_S) as rig:
        fill(weights, 1)
        fill_during_waits(monkeypatch, weights, LENGTH)
        with pytest.raises(UnavailableModelError, match="m/1/w is still being written"):
            await answer(rig)
        assert await answer(rig) == [1] * LENGTH


@pytest.mark.parametrize("name", ["config.pbtxt", "text/labels", "1/.w.Xa81bQ", "2/model.onnx"])
async def test_every_file_that_bears_on_a_model_must_settle(repository, write, name):
    write("m/1/model.onnx")
    write("m/config.pbtxt", 'output { name: "y" label_filename: "text/labels" }')
    write("m/text/labels")
    log = write("m/copy.log")
    await repository.snapshot("m").settle(0.05)
    snapshot = repository.snapshot("m")
    async with snapshot.unchanged():
        log.write_text("a stray file")
    with pytest.raises(UnsettledError):
        async with snapshot.unchanged():
            write(f"m/{name}", "more")


async def test_a_half_written_configuration_is_judged_only_once_it_has_settled(repository, write):
    path = write("m/config.pbtxt", "output {")
    assert path in dict(repository.snapshot("m").entries)
    with pytest.raises(ModelError, match=r"config\.pbtxt"):
        repository.read("m")


def test_a_file_with_holes_must_be_quiet_for_longer(tmp_path):
    path = tmp_path / "w"
    path.touch()
    assert Snapshot.of([path]).quiet_period_s(2) == 2
    os.truncate(path, 1 << 20)
    assert Snapshot.of([path]).quiet_period_s(2) == 60
    path.write_bytes(os.urandom(1 << 20))
    assert Snapshot.of([path]).quiet_period_s(2) == 2


@pytest.mark.parametrize(("age_s", "settle_s"), [(3600, 600), (-3600, 0.01)], ids=["old", "future"])
async def test_old_files_need_no_wait_and_a_wrong_clock_adds_none(
    tmp_path, monkeypatch, age_s, settle_s
):
    now_s = time.time() + age_s
    monkeypatch.setattr("serving.repository.settling.time.time", lambda: now_s)
    settling = asyncio.create_task(Snapshot.of([tmp_path]).settle(settle_s))
    done, _ = await asyncio.wait([settling], timeout=30)
    assert [each.result() for each in done] == [None]
