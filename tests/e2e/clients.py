"""Stock clients on a cluster's Service: a few calls from a node, or a steady load from here.

python -m tests.e2e.clients ADDRESS TOKEN MODEL INPUTS.npz ANSWERS.npy
"""

import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import openai
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.e2e.kubectl import TIMEOUT_S, wait_for
from tests.support.daemons import triton_inputs

# The Service picks a daemon for each connection. This many miss one of two once in 2^23 runs.
CONNECTIONS = 24
_PAUSE_S = 0.1


def connect(address, arguments=(), **options):
    """With a connection of its own: gRPC would share one among all clients of a process."""
    own = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_reconnect_backoff_ms", 1000)]
    return triton.InferenceServerClient(address, channel_args=[*own, *arguments], **options)


def first_output(client, token, model, feeds):
    headers = {"authorization": f"Bearer {token}"}
    result = client.infer(model, triton_inputs(feeds), client_timeout=TIMEOUT_S, headers=headers)
    return result.as_numpy(result.get_response().outputs[0].name)


def over_many_connections(address, token, model, feeds, **options):
    answers = []
    for _ in range(CONNECTIONS):
        with connect(address, **options) as client:
            answers.append(first_output(client, token, model, feeds))
    return answers


@dataclass
class Load:
    """Callers that retry UNAVAILABLE and nothing else. Retries are counted by model and message."""

    address: str
    token: str
    stopped: threading.Event = field(default_factory=threading.Event)
    answers: Counter = field(default_factory=Counter)
    retries: Counter = field(default_factory=Counter)
    callers: list = field(default_factory=list)

    def call_steadily(self, caller, model, cases, check):
        with connect(self.address) as client:
            while not self.stopped.wait(_PAUSE_S):
                feeds, expected = cases[self.answers[caller] % len(cases)]
                check(model, self._answer(caller, client, model, feeds), expected)
                self.answers[caller] += 1

    def _answer(self, caller, client, model, feeds):
        deadline = time.monotonic() + TIMEOUT_S
        while True:
            try:
                return first_output(client, self.token, model, feeds)
            except InferenceServerException as error:
                if error.status() != "StatusCode.UNAVAILABLE" or time.monotonic() > deadline:
                    raise
                self.retries[model, error.message()] += 1
            time.sleep(_PAUSE_S)

    def wait_for_answers(self):
        """Until every caller has had three more. Raises what ended one, if any has ended."""
        before = self.answers.copy()

        def all_answered():
            for caller in self.callers:
                if caller.done():
                    caller.result()
            return all(self.answers[n] >= before[n] + 3 for n in range(len(self.callers)))

        wait_for("every caller to get answers", all_answered)


@contextmanager
def steady_load(address, token, work, check):
    """`work` has a model and its (inputs, expected answer) cases for each caller."""
    load = Load(address, token)
    with ThreadPoolExecutor(len(work)) as pool:
        try:
            for number, (model, cases) in enumerate(work):
                load.callers.append(pool.submit(load.call_steadily, number, model, cases, check))
            load.wait_for_answers()
            yield load
        finally:
            load.stopped.set()
    for caller in load.callers:
        caller.result()


def story(url, token, model, length):
    """The tokens of a greedy chat answer, as they are streamed."""
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{url}/v1", api_key=token, http_client=direct) as client:
        chunks = client.with_options(max_retries=0, timeout=TIMEOUT_S).chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": "Once upon a time"}],
            max_tokens=length,
            temperature=0,
            logprobs=True,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        logprobs = filter(None, (each.choices[0].logprobs for each in chunks))
        tokens = [token.bytes for each in logprobs for token in each.content]
    assert len(tokens) == length
    return tokens


@contextmanager
def steady_streams(stories, expected):
    """Two callers of each, so that some stream is always under way. None may fail or differ."""
    stopped = threading.Event()

    def call_steadily(call):
        while not stopped.is_set():
            assert call() == expected

    with ThreadPoolExecutor(2 * len(stories)) as pool:
        try:
            callers = [pool.submit(call_steadily, each) for each in 2 * stories]
            yield
        finally:
            stopped.set()
    for caller in callers:
        caller.result()


if __name__ == "__main__":
    service, token, name, inputs, output = sys.argv[1:]
    np.save(output, over_many_connections(service, token, name, dict(np.load(inputs))))
