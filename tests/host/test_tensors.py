"""Devices, tensors in DDR, copies, and sessions that take and give tensors."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npu
from npu import host
from npu.errors import InputError
from npu.hardware.faults.injection import inject
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from npu.hardware.state.node import read_cluster
from npu.hardware.state.usage import read_usage
from npu.isa.dtypes import DType
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle, small_classifier

pytestmark = pytest.mark.usefixtures("node")


def usage(node, device):
    return read_usage(read_cluster(node, ClusterId.from_number(device)), 0)


def kill(node, device):
    inject(node, Kind.ECC_UNCORRECTABLE, ClusterId.from_number(device), time.time_ns())


def test_devices_are_the_visible_clusters(monkeypatch):
    assert [each.id for each in host.devices()] == list(range(8))
    monkeypatch.setenv("STC_SET_DEVICES", "2,5,6")
    found = [(card.index, [each.id for each in card.devices]) for card in host.cards()]
    assert found == [(0, [2]), (1, [5, 6])]
    assert host.zeros(1).device == host.get_device(2) != host.get_device(5)
    with pytest.raises(host.DeviceError, match="no device 0; choose from 2,5,6"):
        host.zeros(1, device=0)


def test_each_thread_chooses_its_own_device():
    host.set_device(5)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(host.zeros, 1).result().device.id == 0
    assert host.zeros(1).device.id == 5
    with host.Stream() as stream:
        assert stream.launch(host.zeros, 1).result().device.id == 5


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_copies_within_and_between_clusters_and_cards_keep_every_bit(dtype, shape):
    array = np.asarray(np.abs(normal(*shape, scale=30))).astype(dtype.numpy).T
    tensor = host.to_device(array)
    for device in (0, 1, 6):
        tensor = host.to_device(tensor, device)
    assert (tensor.device.id, tensor.shape, tensor.nbytes) == (6, array.shape, array.nbytes)
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def test_a_tensor_shares_no_memory_with_the_host():
    array = np.ones(3)
    tensor = host.to_device(array)
    array[0] = tensor.numpy()[1] = np.asarray(tensor)[2] = 7
    assert tensor.numpy().tolist() == [1, 1, 1]


def test_a_tensor_is_charged_to_its_cluster_until_it_is_closed_or_dropped(node):
    first, second = host.zeros(1024, device=5), host.zeros(2048, "int8", device=5)
    assert [usage(node, each).reserved_bytes for each in (4, 5)] == [0, 6144]
    assert first.device.free_bytes == first.device.total_bytes - 6144
    first.close()
    first.close()
    assert usage(node, 5).reserved_bytes == 2048
    del second
    assert usage(node, 5).reserved_bytes == 0


def test_a_full_cluster_refuses_a_tensor_and_an_operators_result_but_not_for_garbage():
    large = host.zeros(700_000, "uint8")
    with pytest.raises(host.DeviceMemoryError, match=r"out of DDR.*UINT8 \[700000\].*close a"):
        host.to_device(large)
    with host.zeros(200_000, "uint8") as x, pytest.raises(host.DeviceMemoryError, match="out of"):
        x + 1
    assert large.device.free_bytes == pytest.approx((1 << 20) - 700_000, abs=256)
    large.close()
    cycle = [host.zeros(700_000, "uint8")]
    cycle.append(cycle)
    del cycle
    host.zeros(700_000, "uint8")


def test_peer_copies_reach_the_counters(node):
    host.to_device(host.zeros(1000, device=1), 4)
    sender, receiver = usage(node, 1).counters, usage(node, 4).counters
    assert (sender.peer_bytes, sender.ddr_bytes) == (4000, 4000)
    assert (receiver.peer_bytes, receiver.ddr_bytes) == (0, 4000)


@pytest.mark.parametrize(
    "use",
    [
        host.Tensor.numpy,
        host.to_device,
        lambda x: x + 1,
        lambda x: host.copy(x, normal(2)),
        lambda x: host.copy(x, normal(2), stream=host.Stream()),
        lambda x: host.Stream().launch(print, {"x": [x]}),
    ],
)
def test_a_closed_tensor_is_refused(use):
    with host.zeros(2) as tensor:
        pass
    with pytest.raises(host.DeviceError, match=r"FP32 \[2\] on cluster 0 .* after it was closed"):
        use(tensor)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: host.zeros(-1), "not a shape"),
        (lambda: host.zeros([1.5]), "not a shape"),
        (lambda: host.zeros(1, "complex64"), "no type complex64"),
        (lambda: host.zeros(1, device="0"), "a Device or its id, not str"),
        (lambda: host.to_device([[1], [2, 3]]), "cannot make an array"),
        (lambda: host.copy(host.zeros(2), normal(1)), r"copy FP32 \[1\] into FP32 \[2\]"),
        (lambda: host.copy(host.zeros(2), np.ones(2)), r"copy FP64 \[2\] into FP32 \[2\]"),
        (lambda: host.copy(normal(2), normal(2)), "needs a tensor"),
        (lambda: host.copy([0.0], host.zeros(1)), "a tensor or an array, not list"),
        (lambda: host.copy(np.broadcast_to(normal(1), 2), host.zeros(2)), "read-only"),
        (lambda: host.to_device([1], stream=0), "a Stream or None"),
        (lambda: host.zeros(1) + host.zeros(1, device=4), "copy them to one device"),
        (lambda: pickle.dumps(host.zeros(1)), "cannot be pickled"),
        (lambda: host.Tensor(normal(1)), "made by to_device"),
        (lambda: host.Device(0), "get_device"),
        (host.Event, "made by a stream"),
    ],
)
def test_bad_arguments_are_refused_with_the_reason(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_dead_cluster_refuses_all_but_closing_and_is_no_longer_the_default(node):
    tensor, other = host.zeros(4), host.zeros(4, device=1)
    kill(node, 0)
    for use in (
        tensor.numpy,
        lambda: -tensor,
        lambda: host.copy(tensor, other),
        lambda: host.to_device(tensor, 1),
        lambda: host.zeros(1, device=0),
    ):
        with pytest.raises(npu.CardFaultError, match="cluster 0 of card 0 is dead"):
            use()
    tensor.close()
    assert tensor.device.problem
    assert [usage(node, each).reserved_bytes for each in (0, 1)] == [0, 64]
    assert host.get_device().id == 1


@pytest.mark.parametrize("executor", ["jit", "reference"])
def test_a_tensor_stays_on_its_cluster_between_sessions(node, executor):
    m = ModelBuilder()
    step = m.build(m.Tanh(m.Add(m.input("state", [2, 10]), m.input("bias", [10]))))
    first, second = (npu.InferenceSession(x, executor=executor) for x in (small_classifier(), step))
    images, bias = normal(2, 3, 8, 8), normal(10)
    expected = oracle(small_classifier(), {"x": images})
    states = first.run_on_device(None, {"x": host.to_device(images, 6)})
    for _ in range(3):
        states += second.run_on_device(None, {"state": states[-1], "bias": bias})
        expected += oracle(step, {"state": expected[-1], "bias": bias})
    assert_close([each.numpy() for each in states], expected)
    assert_close(second.run(None, {"state": states[0], "bias": bias}), expected[1:2])
    assert [n for n in range(8) if usage(node, n).counters.instructions] == [6]


def test_a_session_runs_on_the_chosen_device_and_refuses_one_that_lacks_it(monkeypatch):
    elsewhere = host.zeros((1, 3, 8, 8), device=7)
    monkeypatch.setenv("STC_SET_DEVICES", "0,1")
    session = npu.InferenceSession(small_classifier())
    host.set_device(1)
    assert session.run_on_device(None, {"x": normal(1, 3, 8, 8)})[0].device.id == 1
    with pytest.raises(InputError, match="not loaded on cluster 7"):
        session.run(None, {"x": elsewhere})
    with pytest.raises(InputError, match='input "x": expected FP32'):
        session.run(None, {"x": host.zeros((1, 3, 8, 8), "int32")})
