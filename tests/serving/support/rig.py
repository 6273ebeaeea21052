"""A core with no transport, which compiles in this process to be quick."""

import asyncio
import os
from contextlib import asynccontextmanager

import onnx
from prometheus_client import CollectorRegistry

from npu.hardware.access.holder import held_clusters
from serving.core.data_plane import Core
from serving.core.request import InferRequest
from serving.engines.queue import QueueLimits
from serving.models.loader import Loader
from serving.models.reconciler import Control, Mode, Plan
from serving.models.registry import Catalog
from serving.repository.folder import Repository
from serving.telemetry.collectors import StateCollector, TritonCollector
from serving.telemetry.metrics import Metrics


class InlineWorkers:
    def call(self, function, *arguments):
        return function(*arguments)

    def download(self, _abandoned, function, *arguments):
        return function(*arguments)


def put_model(root, name, model, version=1, config=None):
    """Add a version to a repository, all at once."""
    staging = root / name / ".new"
    staging.mkdir(parents=True)
    onnx.save(model, staging / "model.onnx")
    staging.rename(root / name / str(version))
    if config is not None:
        (root / name / "config.pbtxt").write_text(config)


class Rig:
    def __init__(self, root, mode, clusters, limits, cache_dir, settle_s):
        self.registry, self.workers = CollectorRegistry(), InlineWorkers()
        metrics = Metrics(self.registry)
        held = held_clusters(os.environ)[:clusters]
        loader = Loader(held, self.workers, cache_dir, settle_s=settle_s)
        self.catalog = Catalog(loader, metrics, limits)
        self.control = Control(self.catalog, Plan((), Repository(root), mode, (), 0.01, settle_s))
        self.core = Core(self.catalog, self.control, metrics)
        self.registry.register(StateCollector(self.core))
        self.registry.register(TritonCollector(self.core))
        self.answered = []

    async def infer(self, name, feeds, version="", tag=None, **options):
        async with self.core.request(name, version) as model:
            outputs = await model.infer(InferRequest(feeds, **options))
        self.answered.append(tag)
        return outputs

    async def start(self, *requests):
        """These all reach their queues before any is run."""
        tasks = [asyncio.create_task(each) for each in requests]
        await asyncio.sleep(0)
        return tasks

    def metric(self, name, model, **labels):
        return self.registry.get_sample_value(name, {"model": model, "version": "1", **labels})

    def batches(self, name):
        (report,) = self.core.statistics(name, "")
        return {
            each["batch_size"]: each["compute_infer"]["count"] for each in report["batch_stats"]
        }


@asynccontextmanager
async def running_core(root, mode=Mode.NONE, clusters=1, cache_dir=None, settle_s=0, **limits):
    rig = Rig(root, mode, clusters, QueueLimits(**limits), cache_dir or root / ".cache", settle_s)
    try:
        await rig.core.start()
        yield rig
    finally:
        await rig.catalog.close()
