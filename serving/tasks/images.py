"""Image classification, and the way from image files to `pixel_values` that a backend shares."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
import numpy as np

from npu.errors import InputError, ModelError, quoted
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array, DType
from npu.runtime.loading.task_files import PREPROCESSOR
from npu.tasks.images.decoding import DecodedImage, decode_base64_image, decode_image
from npu.tasks.images.preprocessor import Preprocessor, compile_preprocessing
from npu.tasks.images.settings import ImageSettings, image_settings
from npu.tasks.scores import activation_for, logits_of, scores_model
from npu.tokenising.model_files import json_object, parsed
from serving.core.request import InferRequest
from serving.core.tensors import Buffer
from serving.engines.engine import Engine
from serving.engines.failures import with_room
from serving.engines.unbatched.calls import CallEngine
from serving.tasks.task import GraphPlacer, Task, TaskHost, TaskKind, TaskSource

MAX_IMAGES = 256

_T = TypeVar("_T")


class _Config(msgspec.Struct):
    model_type: str | None = None
    architectures: list[str] | None = None
    id2label: dict[str, str | int] | None = None
    problem_type: str | None = None


def read_image_settings(
    files: Mapping[str, bytes], overrides: Mapping[str, Any] = {}
) -> ImageSettings:
    config = {**json_object(files, PREPROCESSOR), **overrides}
    model_type = parsed(files, "config.json", _Config).model_type
    try:
        return image_settings(config, model_type)
    except ModelError as error:
        where = "its parameters" if overrides or PREPROCESSOR not in files else PREPROCESSOR
        raise ModelError(f"{where}: {error}") from None


class ImageTask(Task):
    """What takes image files. Each gives `pixel_values` of this `shape`."""

    def __init__(self, placer: GraphPlacer, settings: ImageSettings, dtype: DType) -> None:
        compiled = placer.workers.call(compile_preprocessing, settings, dtype)
        models = {name: placer.place(each) for name, each in compiled.items()}
        self._preprocessor, self._dtype = Preprocessor(settings, models), dtype
        self.shape = (3, *settings.crop)
        self.settings = {**settings.crop._asdict(), "resample": settings.filter.name.lower()}

    def start(self, host: TaskHost) -> Sequence[Engine]:
        self._host, self._engine = host, CallEngine(host.limits, host.scheduler.wake)
        return [self._engine]

    def _size_bytes(self, count: int) -> int:
        """Of the `pixel_values` of so many images, if a request may have that many."""
        if not 0 < count <= MAX_IMAGES:
            raise InputError(f"expected 1 to {MAX_IMAGES} images, got {count}")
        return count * int(np.prod(self.shape)) * self._dtype.size_bytes

    async def _pixel_values(
        self, files: Sequence[Buffer], is_base64: bool = False
    ) -> tuple[Array, HeldCluster | None]:
        """And where the last was made. Only a few files are queued at once, so none hogs the pool.

        The first bad file ends the work on the others.
        """
        decoders, values = self._host.decoders, np.empty((len(files), *self.shape), self._dtype)
        decoder = decode_base64_image if is_base64 else decode_image
        numbers, last = iter(range(len(files))), None

        async def work() -> None:
            nonlocal last
            for number in numbers:
                try:
                    async with decoders.decoded("image", decoder, files[number]) as image:
                        values[number], last = await self._preprocessed(image)
                except InputError as error:
                    raise InputError(f"image {number}: " * (len(files) > 1) + str(error)) from None

        tasks = [asyncio.create_task(work()) for _ in range(min(decoders.processes, len(files)))]
        try:
            await asyncio.gather(*tasks)
        finally:
            while tasks:  # An error's traceback has this frame, and they have that error.
                tasks.pop().cancel()
        return values, last

    async def _preprocessed(self, image: DecodedImage) -> tuple[Array, HeldCluster | None]:
        preprocessor = self._preprocessor
        with self._host.memory.reserve(preprocessor.working_bytes(image), "resizing the image"):
            return await self._on_card(lambda at: (preprocessor.run(image, at), at))

    async def _on_card(self, function: Callable[[HeldCluster | None], _T]) -> _T:
        return await with_room(self._host.make_room, partial(self._engine.call, function))


class ImageClassification(ImageTask):
    """The model itself runs as for raw tensors, so callers of either kind share its batches."""

    name = "image-classification"

    def __init__(self, source: TaskSource) -> None:
        if PREPROCESSOR not in source.files:
            raise ModelError(f"it has no {PREPROCESSOR}")
        config, graph = parsed(source.files, "config.json", _Config), source.compiled.graph
        settings, (first, *others) = read_image_settings(source.files), source.model.inputs
        self._input, (self._output, self.labels) = first.name, logits_of(graph, config.id2label)
        if others or first.dtype.kind != "f":
            raise ModelError(f"input {quoted((others or [first])[0].name)}: expected only pixels")
        if any(each.reshape is not None for each in source.config.inputs):
            raise ModelError(f"its configuration reshapes the input {quoted(first.name)}")
        if source.config.outputs and all(x.name != self._output for x in source.config.outputs):
            raise ModelError(f"its configuration leaves out the output {quoted(self._output)}")
        source.model.prepare({first.name: (1, 3, *settings.crop)})
        super().__init__(source, settings, DType(first.dtype.name))
        self.activation = activation_for(config.problem_type, len(self.labels))
        logits = next(each for each in source.model.outputs if each.name == self._output)
        self._scores = source.load_graph(scores_model, DType(logits.dtype.name), len(self.labels))

    async def classify(self, files: Sequence[Buffer], is_base64: bool, activation: str) -> Array:
        """[images, labels]. `activation` is one of SCORES."""
        host, rows = self._host, []
        with host.memory.reserve(self._size_bytes(len(files)), "the images' pixel values"):
            values, _ = await self._pixel_values(files, is_base64)
            for start in range(0, len(values), host.batch_rows):
                inputs = {self._input: values[start : start + host.batch_rows]}
                outputs = await host.infer(InferRequest(inputs, {self._output: 0}))
                rows.append(outputs[self._output].reshape(-1, len(self.labels)))
        run = partial(self._scores.run, {"logits": np.concatenate(rows)}, [activation])
        scores = await self._on_card(run)
        host.count_inputs(len(files))
        return scores[activation]


def _is_classifier(files: Mapping[str, bytes]) -> bool:
    classes = PREPROCESSOR in files and parsed(files, "config.json", _Config).architectures
    return any("ForImageClassification" in each for each in classes or ())


IMAGE_CLASSIFICATION = TaskKind(ImageClassification.name, _is_classifier, ImageClassification)
