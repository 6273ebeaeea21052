"""Launches the programs that turn a decoded image into a model's `pixel_values`."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.passes.pack_weights import pool_constants
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array, DType
from npu.runtime.load import RunnableModel
from npu.tasks.images.colour import normalise_graph, rgb_graph, whiten_graph
from npu.tasks.images.decoding import Colour, DecodedImage
from npu.tasks.images.geometry import Axis, axes_of
from npu.tasks.images.resizing import BLOCK, TAP_GROUP, filter_graph, resize_graph
from npu.tasks.images.settings import Filter, ImageSettings, Size

# An image is resized in strips of about this many pixels, which bounds the scratch of any image.
_STRIP_PIXELS = 1 << 19
_RESIZES = ("resize rows", "resize columns")


def compile_preprocessing(settings: ImageSettings, dtype: DType) -> dict[str, CompiledModel]:
    """The small models that a `Preprocessor` runs. They suit images of every size."""
    graphs = {
        **{str(each): rgb_graph(each) for each in Colour if each is not Colour.RGB},
        **({"whiten": whiten_graph()} if settings.whitens else {}),
        "filter": filter_graph(settings.filter),
        **{name: resize_graph(axis) for axis, name in enumerate(_RESIZES)},
        "normalise": normalise_graph(settings, dtype),
    }
    return {name: CompiledModel(*pool_constants(x), "fp32") for name, x in graphs.items()}


@dataclass(frozen=True)
class Preprocessor:
    """`models` are those of `compile_preprocessing`, on the card."""

    settings: ImageSettings
    models: Mapping[str, RunnableModel]

    def working_bytes(self, image: DecodedImage) -> int:
        """What `run` holds between its launches: the image with one axis resized."""
        first, second = axes_of(Size(*image.pixels.shape[:2]), image.orientation, self.settings)
        return _rounded_up(first.cropped, BLOCK) * second.length * 3

    def run(self, image: DecodedImage, npc_cluster: HeldCluster | None = None) -> Array:
        """Gives (3, height, width). Only what is inside the crop is computed."""
        first, second = axes_of(Size(*image.pixels.shape[:2]), image.orientation, self.settings)
        filters = [self._filter(axis, npc_cluster) for axis in (first, second)]
        start, last = filters[1]["sources"].min(), filters[1]["sources"].max()
        filters[1]["sources"] = filters[1]["sources"] - start
        read = _part(image.pixels, second.stored, start, last + 1)
        half = self._resize(read, first.stored, filters[0], image, npc_cluster)
        whole = self._resize(half[: first.cropped], 1, filters[1], None, npc_cluster)
        strides = (first.cropped, 1) if second.is_vertical else (1, first.cropped)
        feeds = {"pixels": whole.reshape(-1, 3), "strides": np.array(strides, np.int32)}
        return self._run("normalise", feeds, npc_cluster)["pixel_values"]

    def _filter(self, axis: Axis, npc_cluster: HeldCluster | None) -> dict[str, Array]:
        kind, count = self.settings.filter, _rounded_up(axis.cropped, BLOCK)
        positions = axis.nearest(count) if kind is Filter.NEAREST else axis.positions(count)
        taps = np.arange(_rounded_up(axis.span(BLOCK, kind), TAP_GROUP), dtype=np.float64)
        feeds = {
            "positions": positions.astype(np.float64).reshape(-1, BLOCK, 1, 1),
            "taps": taps.reshape(-1, TAP_GROUP),
            "length": np.array([axis.length], np.float64),
            "resized": np.array([axis.resized], np.float64),
            "is_backwards": np.array([axis.is_backwards]),
        }
        return self._run("filter", feeds, npc_cluster)

    def _resize(
        self,
        pixels: Array,
        axis: int,
        bank: Mapping[str, Array],
        colours_of: DecodedImage | None,
        npc_cluster: HeldCluster | None,
    ) -> Array:
        """Gives (outputs, lines, 3). The pixels are RGB, unless they are of that image."""
        lines, sources = pixels.shape[1 - axis], bank["sources"]
        step = max(_STRIP_PIXELS // max(pixels.shape[axis], sources.size), 1)
        resized = np.empty((len(sources) * BLOCK, lines, 3), np.uint8)
        for start in range(0, lines, step):
            strip = _part(pixels, 1 - axis, start, start + step)
            if colours_of:
                strip = self._in_rgb(strip, colours_of, npc_cluster)
            part = self._run(_RESIZES[axis], {"pixels": strip, **bank}, npc_cluster)
            resized[:, start : start + step] = part["pixels"]
        return resized

    def _in_rgb(self, strip: Array, image: DecodedImage, npc_cluster: HeldCluster | None) -> Array:
        feeds = {"pixels": strip}
        if image.colour is not Colour.RGB:
            palette = {} if image.colour is Colour.CMYK else {"palette": image.palette}
            feeds = self._run(image.colour, feeds | palette, npc_cluster)
        if self.settings.whitens and image.transparent is not None:
            feeds = self._run("whiten", feeds | {"transparent": image.transparent}, npc_cluster)
        return feeds["pixels"]

    def _run(
        self, name: str, feeds: Mapping[str, Array], npc_cluster: HeldCluster | None
    ) -> dict[str, Array]:
        return self.models[name].run(feeds, cluster=npc_cluster)


def _part(pixels: Array, axis: int, start: int, end: int) -> Array:
    return pixels[:, start:end] if axis else pixels[start:end]


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
