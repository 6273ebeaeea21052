"""Dispatches a run to a model's usual graph or, if axes of one name differ, the general graph."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from npu.cancellation import holding
from npu.errors import DeviceError, InputError, ModelError, TiedAxesError
from npu.forks import fork_safe
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array
from npu.isa.tile import Shape
from npu.runtime.device.tensor import DeviceTensor
from npu.runtime.execution.model import LoadedModel
from npu.runtime.multicluster.model import SplitModel
from npu.runtime.programs.cache import REJECTIONS

PlacedModel = LoadedModel | SplitModel


class DispatchingModel:
    """Has the interface of LoadedModel, and is thread-safe.

    `load_general` is called lazily by `prepare` or a run, or by `warm` if it is `expected`. The
    other methods never block.
    """

    def __init__(
        self, usual: PlacedModel, load_general: Callable[[], PlacedModel], expected: bool
    ) -> None:
        self.signature, self.inputs, self.outputs = usual.signature, usual.inputs, usual.outputs
        self.precision, self.cluster_count = usual.precision, usual.cluster_count
        self.guard, self.clusters_per_run = usual.guard, usual.clusters_per_run
        self._usual, self._load_general, self._expected = usual, load_general, expected
        self._general: PlacedModel | None = None
        self._loading_lock = fork_safe(threading.Lock())
        self._is_closed = False

    def can_run(self) -> bool:
        return self._usual.can_run()

    def is_prepared(self, shapes: Mapping[str, Shape]) -> bool:
        model = self._loaded_for(shapes)
        return model is not None and model.is_prepared(shapes)

    def is_quick(self, shapes: Mapping[str, Shape], cluster: HeldCluster) -> bool:
        model = self._loaded_for(shapes)
        return model is not None and model.is_quick(shapes, cluster)

    def prepare(self, shapes: Mapping[str, Shape]) -> None:
        try:
            self._usual.prepare(shapes)
        except TiedAxesError as difference:
            with self._general_for(difference) as general:
                general.prepare(shapes)

    def warm(self) -> None:
        self._usual.warm()
        if self._expected:
            with suppress(*REJECTIONS):  # The error is raised again to a run that needs it.
                self._load().warm()

    def run(
        self,
        feeds: Mapping[str, Array],
        output_names: Sequence[str] | None = None,
        cluster: HeldCluster | None = None,
        retry_in_fp32: bool = True,
    ) -> dict[str, Array]:
        try:
            return self._usual.run(feeds, output_names, cluster, retry_in_fp32)
        except TiedAxesError as difference:
            with self._general_for(difference) as general:
                return general.run(feeds, output_names, cluster, retry_in_fp32)

    def run_on_device(
        self,
        feeds: Mapping[str, Array | DeviceTensor],
        output_names: Sequence[str] | None = None,
        cluster: HeldCluster | None = None,
    ) -> dict[str, DeviceTensor]:
        try:
            return self._usual.run_on_device(feeds, output_names, cluster)
        except TiedAxesError as difference:
            with self._general_for(difference) as general:
                return general.run_on_device(feeds, output_names, cluster)

    def close(self) -> None:
        self._is_closed = True
        self._usual.close()
        if self._general is not None:
            self._general.close()

    def _loaded_for(self, shapes: Mapping[str, Shape]) -> PlacedModel | None:
        try:
            self.signature.bind(shapes)
        except TiedAxesError:
            return self._general
        return self._usual

    @contextmanager
    def _general_for(self, difference: TiedAxesError) -> Iterator[PlacedModel]:
        """If the request is rejected, the axes that differ are the likeliest reason: name them."""
        try:
            general = self._general or self._load()
        except ModelError as error:
            raise InputError(f"{difference}: {error}") from None
        try:
            yield general
        except InputError as error:
            error.args = (f"{error} ({difference})",)
            raise error from None

    def _load(self) -> PlacedModel:
        with holding(self._loading_lock):
            if self._general is None and not self._is_closed:
                general = self._load_general()
                general.guard = self.guard
                self._general = general
            if self._general is None or self._is_closed:  # `close` does not wait for a load.
                self.close()
                raise DeviceError("the model has been unloaded")
            return self._general
