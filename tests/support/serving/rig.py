"""A data plane with no adapter, which compiles in this process to be quick."""

import asyncio
import os
from contextlib import asynccontextmanager

import onnx
from prometheus_client import CollectorRegistry

from npu.hardware.access.holder import held_clusters
from npu.memory_budget import MemoryBudget
from serving.core.request import InferRequest
from serving.dataplane.call import Call
from serving.dataplane.local import LocalServer
from serving.dataplane.plane import DataPlane
from serving.engines.queue import QueueLimits
from serving.models.collectors import StateCollector, TritonCollector
from serving.models.loader import Loader
from serving.models.model_control import ControlMode, ControlSettings, ModelControl
from serving.models.reconciler import Reconciler
from serving.models.registry import ModelRegistry
from serving.repository.folder import Repository
from serving.security.credentials import Credentials
from serving.telemetry.metrics import Metrics


class InlineWorkers:
    memory = MemoryBudget()

    def before_call(self):
        """A test may replace it, to hold or fail the calls."""

    def call(self, function, *arguments):
        self.before_call()
        return function(*arguments)

    def download(self, function, *arguments, variables):
        return self.call(function, *arguments)

    def close(self):
        """It has no process."""


def put_model(root, name, model, version=1, config=None):
    """Add a version to a repository, all at once."""
    staging = root / name / ".new"
    staging.mkdir(parents=True)
    onnx.save(model, staging / "model.onnx")
    staging.rename(root / name / str(version))
    if config is not None:
        (root / name / "config.pbtxt").write_text(config)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


class DirectCall(Call):
    client_address = path = ""

    def __init__(self, model, version):
        super().__init__(MemoryBudget())
        self.model, self.version = model, version

    def header(self, name):
        return None

    async def read(self, limit):
        """It has no body."""

    async def send(self, part):
        raise AssertionError("a direct call has no stream")


class Rig:
    def __init__(self, root, mode, clusters, limits, cache_dir, settle_s):
        self.prometheus, self.workers = CollectorRegistry(), InlineWorkers()
        metrics = Metrics(self.prometheus)
        held = held_clusters(os.environ)[:clusters]
        loader = Loader(held, self.workers, cache_dir, settle_s=settle_s)
        self.registry = ModelRegistry(loader, metrics, limits)
        self.reconciler = Reconciler(self.registry)
        settings = ControlSettings((), Repository(root), mode, (), 0.01, settle_s)
        self.control = ModelControl(self.registry, self.reconciler, settings)
        self.local = LocalServer(self.registry, self.control)
        self.plane = DataPlane(
            self.local, self.control, None, Credentials(), metrics, 2**20, MemoryBudget()
        )
        self.prometheus.register(StateCollector(self.registry, lambda: self.local.ready))
        self.prometheus.register(TritonCollector(self.registry))
        self.answered = []

    async def infer(self, name, feeds, version="", tag=None, **options):
        request = InferRequest(feeds, **options)

        async def handle(model, call):
            call.join(request.sequence)
            return await model.infer(request)

        outputs = await self.plane.infer(handle, DirectCall(name, version))
        self.answered.append(tag)
        return outputs

    async def start(self, *requests):
        """These all reach their queues before any is run."""
        tasks = [asyncio.create_task(each) for each in requests]
        await asyncio.sleep(0)
        return tasks

    def metric(self, name, model, **labels):
        return self.prometheus.get_sample_value(name, {"model": model, "version": "1", **labels})

    def batches(self, name):
        (model,) = self.local.served(name)
        totals = model.statistics.by_batch_size
        return {size: x["compute_infer"].count for size, x in totals.items()}


@asynccontextmanager
async def running_server(
    root, mode=ControlMode.NONE, clusters=1, cache_dir=None, settle_s=0, **limits
):
    rig = Rig(root, mode, clusters, QueueLimits(**limits), cache_dir or root / ".cache", settle_s)
    try:
        await rig.local.start()
        yield rig
    finally:
        await rig.reconciler.close()
        await rig.registry.close()
