"""Tensors in a cluster's DDR, and copies to, from and between them."""

import gc
import math
import weakref
from collections.abc import Iterable

import numpy as np

from npu.emulator.timing.links import host_copy_cycles, local_copy_cycles, peer_copy_cycles
from npu.errors import DeviceError, DeviceFullError, DeviceMemoryError, InputError
from npu.hardware.access.holder import HeldCluster, Reservation
from npu.hardware.state.slots import Counters
from npu.isa.dtypes import Array, DType, tensor_type
from npu.isa.memory import aligned, allocate
from npu.isa.tile import Shape
from npu.runtime.device.arenas import reserve_ddr
from npu.runtime.device.clock import card_clock
from npu.runtime.device.watchdog import check_alive

_ADVICE = "close a tensor, unload a model, or end a process that `stc smi` lists"


class DeviceTensor:
    """A dense tensor, which reserves its cluster's DDR until it is closed or garbage collected.

    It starts as zeros, or takes ownership of `data`, which nothing else may refer to. `purpose`
    names it in the error if DDR is full.
    """

    def __init__(
        self,
        cluster: HeldCluster,
        dtype: DType,
        shape: Shape,
        data: Array | None = None,
        purpose: str = "",
    ) -> None:
        self._cluster, self.dtype, self.shape = cluster, dtype, shape
        self.size_bytes = math.prod(shape) * dtype.size_bytes
        self._free = weakref.finalize(self, self._reserve(purpose).release)
        try:
            self._data: Array | None = np.zeros(shape, dtype.numpy) if data is None else data
        except (MemoryError, ValueError) as error:
            self.close()
            raise DeviceMemoryError(f"the host cannot hold the tensor {self}: {error}") from None

    def __str__(self) -> str:
        return tensor_type(self.dtype, self.shape)

    @property
    def cluster(self) -> HeldCluster:
        return self._cluster.current()

    @property
    def is_closed(self) -> bool:
        return self._data is None

    @property
    def data(self) -> Array:
        """The storage itself, for programs. The host must copy it with `transfer`."""
        if (data := self._data) is None:
            raise self._closed_error()
        return data

    def check_open(self) -> None:
        if self.is_closed:
            raise self._closed_error()

    def clear(self) -> None:
        """Make it zeros again, which take no host memory until they are written."""
        self.check_open()
        self._data = allocate(self.size_bytes).view(self.dtype.numpy).reshape(self.shape)

    def close(self) -> None:
        self._data = None
        self._free()

    def _closed_error(self) -> DeviceError:
        return DeviceError(f"the tensor {self} on {self.cluster.id} is used after it was closed")

    def _reserve(self, purpose: str) -> Reservation:
        request = aligned(self.size_bytes), purpose or f"the tensor {self}", _ADVICE
        try:
            return reserve_ddr(self.cluster, *request)
        except DeviceFullError:
            gc.collect()  # Unreachable tensors may hold DDR, which the collector does not track.
            return reserve_ddr(self.cluster, *request)


def transfer(target: DeviceTensor | Array, source: DeviceTensor | Array) -> None:
    """Copy between equal types and shapes, at least one on the card. It needs no lease."""
    ends = [each for each in (source, target) if isinstance(each, DeviceTensor)]
    into, out_of = contents(target), contents(source)
    for end in ends:
        check_alive(end.cluster)
    into[...] = out_of
    first, size_bytes = ends[0].cluster, ends[0].size_bytes
    if len(ends) == 1:
        card_clock.advance(host_copy_cycles(size_bytes, first.spec), first.spec)
    else:
        _count_card_copy(size_bytes, first, ends[1].cluster)


def count_peer_copy(size_bytes: int, source: HeldCluster, target: HeldCluster) -> None:
    """Account for a copy from one launch's outputs to another's inputs, without a tensor."""
    check_alive(source)
    check_alive(target)
    _count_card_copy(size_bytes, source, target)


def _count_card_copy(size_bytes: int, source: HeldCluster, target: HeldCluster) -> None:
    """One sysDMA engine reads the source's DDR while another writes the target's."""
    if source is target:
        cycles = round(local_copy_cycles(size_bytes, source.spec))
        both = Counters(ddr_bytes=2 * size_bytes, cycles=cycles)
        source.record(both._replace(dma_in_cycles=cycles, dma_out_cycles=cycles))
    else:
        same_card = source.id.card == target.id.card
        cycles = round(peer_copy_cycles(size_bytes, source.spec, target.spec, same_card))
        theirs = round(cycles * target.spec.frequency_mhz / source.spec.frequency_mhz)
        moved = Counters(ddr_bytes=size_bytes)
        source.record(moved._replace(cycles=cycles, dma_in_cycles=cycles, peer_bytes=size_bytes))
        target.record(moved._replace(cycles=theirs, dma_out_cycles=theirs))
    card_clock.advance(cycles, source.spec)


def contents(value: DeviceTensor | Array) -> Array:
    return value.data if isinstance(value, DeviceTensor) else value


def cluster_of(values: Iterable[object]) -> HeldCluster | None:
    """The one cluster that the tensors among these are on, or None if there are no tensors."""
    clusters = list(dict.fromkeys(x.cluster for x in values if isinstance(x, DeviceTensor)))
    if len(clusters) > 1:
        raise InputError(
            f"the tensors are on {clusters[0].id} and on {clusters[1].id}, but a cluster reads "
            "only its own DDR; copy them to one device"
        )
    return clusters[0] if clusters else None
