"""`npu.TextGenerator`."""

import gc
import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import npu
from npu.errors import DeviceError, InputError, ModelError
from npu.generation.scheduling import step
from npu.hardware.spec import STCP920
from tests.support.cards import run_python
from tests.support.checkpoints import write_checkpoint
from tests.support.generation_cores import finished, new_core, prompt, request, tiny_model
from tests.support.onnx_models import small_classifier
from tests.support.small_ddr import kill, reserved_bytes, stall, usages

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 12}
MESSAGES = [{"role": "user", "content": "Hello é"}]


@pytest.fixture(scope="module")
def generator():
    with npu.TextGenerator(tiny_model(), threads=1) as found:
        yield found


class Gate:
    """Holds each step until it is let through, and notes how many sequences it has."""

    def __init__(self):
        self.sizes, self.reached, self._open = [], threading.Semaphore(0), threading.Event()
        self._passes, self._run = threading.Semaphore(0), step.run_step

    def __call__(self, model, cache, chunks):
        self.sizes.append(len(chunks))
        self.reached.release()
        if not self._open.is_set():
            self._passes.acquire()
        return self._run(model, cache, chunks)

    def let_through(self, steps):
        self._passes.release(steps)

    def open(self):
        self._open.set()
        self._passes.release(8)


@pytest.fixture
def gate(monkeypatch):
    monkeypatch.setattr(step, "run_step", found := Gate())
    yield found
    found.open()


def wait_until_idle(generator):
    while threads := tuple(generator._driver._threads):
        threads[0].join()
    assert generator._driver.core.statistics()[:3] == (0, 0, 0)


def alone(tokens, max_tokens=12, **sampling):
    return finished(new_core(cache_tokens=1024), request(tokens, max_tokens, **sampling))


def test_it_takes_a_text_messages_or_token_ids(generator):
    chat = "<|im_start|>user\nHello é<|im_end|>\n<|im_start|>assistant\n"
    expected = alone(generator.encode(chat))
    for given in (chat, MESSAGES, list(generator.encode(MESSAGES))):
        stream = generator.generate(given, **GREEDY, logprobs=2, seed=None)
        assert "".join(stream) == expected.text
        assert (stream.tokens, stream.finish_reason) == (expected.tokens, "length")
        assert [each.top[0][0] for each in stream.logprobs] == expected.tokens
    assert list(stream) == []
    before, _, _ = expected.text.partition(stop := expected.text[5:7])
    assert "".join(generator.generate(chat, **GREEDY, stop=stop)) == before


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        ("", {}, "the prompt is empty"),
        (["a", "b"], {}, "call generate once for each"),
        (MESSAGES[0], {}, "a list of messages"),
        (b"Hello", {}, "a prompt is a text"),
        (None, {}, "a prompt is a text"),
        ("x" * 2000, {}, "maximum context length is 1024"),
        ("Hello", {"temperature": -1}, "temperature must be"),
        ("Hello", {"chat_template_kwargs": {"a": 1}}, "are for messages"),
    ],
    ids=range(8),
)
def test_a_bad_call_is_refused_at_once(generator, given, settings, message):
    with pytest.raises(InputError, match=message):
        generator.generate(given, **settings)


def test_an_unknown_setting_and_another_kind_of_model_are_refused(generator):
    with pytest.raises(TypeError, match="max_new_tokens"):
        generator.generate("Hello", max_new_tokens=5)
    with pytest.raises(ModelError, match="not a language model"):
        npu.TextGenerator(small_classifier())


def test_callers_on_several_threads_share_steps(generator, gate):
    started = threading.Barrier(8, gate.open)

    def call(seed):
        stream = generator.generate(prompt(9, seed), **GREEDY | {"temperature": 1, "seed": seed})
        started.wait()
        return "".join(stream)

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(call, range(8)))
    assert gate.sizes.count(8) >= 9
    assert texts == [alone(prompt(9, n), temperature=1, seed=n).text for n in range(8)]


@pytest.mark.parametrize("how", ["close", "drop", "interrupt"])
def test_an_abandoned_stream_is_stopped_and_frees_its_blocks(generator, gate, how):
    stream = generator.generate(prompt(9), ignore_eos=True)
    gate.reached.acquire()
    if how == "close":
        stream.close()
    elif how == "drop":
        del stream
    else:
        real, main = stream._read, threading.get_ident()
        stream._read = lambda: signal.pthread_kill(main, signal.SIGINT) or real()
        with pytest.raises(KeyboardInterrupt):
            next(stream)
    assert generator._driver.core.statistics().used_blocks == 0
    gate.open()
    wait_until_idle(generator)
    assert gate.sizes == [1]


def test_npc_clusters_run_at_once_and_a_dying_one_loses_no_token(use_card, gate):
    node = use_card(STCP920)
    with npu.TextGenerator(tiny_model(), threads=1, max_sequences=1) as own:
        streams = [own.generate(prompt(9, n), **GREEDY) for n in range(2)]
        gate.let_through(6)
        for _ in range(8):  # Six have ended, and one is under way on each.
            gate.reached.acquire()
        kill(node, 0)
        gate.open()
        assert ["".join(x) for x in streams] == [alone(prompt(9, n)).text for n in range(2)]
        assert own._driver.core.statistics().moved == 1
    assert usages(node)[1].counters.macs > 0


def test_closing_stops_a_hung_step_fails_its_stream_and_releases_the_card(use_card, gate):
    node = use_card(STCP920)
    own = npu.TextGenerator(tiny_model(), threads=1)
    stall(node, 0)
    gate.open()
    stream = own.generate("Hello")
    gate.reached.acquire()
    own.close()
    assert reserved_bytes(node) == [0] * 4
    with pytest.raises(DeviceError, match="unloaded"):
        next(stream)
    with pytest.raises(InputError, match="closed"):
        own.generate("Hello")


def test_a_stream_outlives_its_generator_and_then_the_card_is_released(use_card):
    expected, node = alone(prompt(9)).text, use_card(STCP920)
    stream = npu.TextGenerator(tiny_model(), threads=1).generate(prompt(9), **GREEDY)
    threads = tuple(stream._driver._threads)
    assert "".join(stream) == expected
    for each in threads:
        each.join()
    del stream
    gc.collect()
    assert reserved_bytes(node) == [0] * 4


def test_a_forked_child_generates_while_its_parent_is_in_a_step(generator, gate):
    inherited = generator.generate(prompt(9), **GREEDY)
    gate.reached.acquire()
    reader, writer = os.pipe()
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        try:
            step.run_step = gate._run
            with pytest.raises(InputError, match="parent's stream"):
                next(inherited)
            os.write(writer, "".join(generator.generate(prompt(9), **GREEDY)).encode())
        finally:
            os._exit(0)
    os.close(writer)
    gate.open()
    with os.fdopen(reader, "rb") as pipe:
        assert pipe.read().decode() == "".join(inherited) != ""
    os.waitpid(child, 0)


def test_a_program_can_end_with_streams_under_way(tmp_path):
    script = f"""
        import npu
        generator = npu.TextGenerator({str(write_checkpoint(tmp_path))!r})
        streams = [generator.generate("Hello", ignore_eos=True) for _ in range(200)]
        print(next(streams[0]) != "")
    """
    assert run_python(os.environ, script) == "True"
