"""A tiny language model for daemons to serve, and the stock clients that ask it for text."""

import json
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from queue import SimpleQueue

import numpy as np
import openai
import pytest
import tritonclient.grpc as triton
from tokenizers import Tokenizer, processors

from tests.support.checkpoints import BOS, SPECIAL_TOKENS, write_checkpoint
from tests.support.daemons import triton_inputs, wait_until

CONTEXT_LENGTH = 2**16
EOS_IDS = [2, 0, 77]
# Far more than the model can write while a test lasts.
ENDLESS = {"max_tokens": CONTEXT_LENGTH - 1000, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello there"}]

# The SDK marks `completions.create` so, in just this word.
calls_completions = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.name or m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ speaker or 'assistant' }}\n{% endif %}"
)


def write_tiny(folder):
    """Both its tokeniser and its template add a BOS token, and it has several EOS tokens."""
    write_checkpoint(folder, max_position_embeddings=CONTEXT_LENGTH)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS_IDS}))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    tokeniser, bos = tokeniser_of(folder), SPECIAL_TOKENS[BOS]
    tokeniser.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, BOS)]
    )
    tokeniser.save(str(folder / "tokenizer.json"))
    return folder


def tokeniser_of(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def openai_client(daemon, api_key="unused", kind=openai.OpenAI, tls=None):
    is_async = kind is openai.AsyncOpenAI
    http = openai.DefaultAsyncHttpxClient if is_async else openai.DefaultHttpxClient
    return kind(
        base_url=f"{'https' if tls else 'http'}://{daemon.http_address}/v1",
        api_key=api_key,
        max_retries=0,
        http_client=http(trust_env=False, verify=tls or False),
    )


@contextmanager
def posted(daemon, path, body, **headers):
    """The connection, whose answer is still to be read."""
    with closing(HTTPConnection(daemon.http_address, timeout=120)) as connection:
        text = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("POST", path, text, headers)
        yield connection


def post(daemon, path, body, **headers):
    """The status, and the JSON or else the data of each event."""
    with posted(daemon, path, body, **headers) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    if not response.getheader("Content-Type").startswith("text/event-stream"):
        return response.status, json.loads(text)
    *events, rest = text.split("\n\n")
    assert not rest
    assert all(each.startswith("data: ") for each in events)
    return response.status, [x if (x := each[6:]) == "[DONE]" else json.loads(x) for each in events]


class TritonStream:
    """tritonclient's stream. Leaving it cancels what is unanswered."""

    def __init__(self, daemon, headers=None, **options):
        self.client = triton.InferenceServerClient(daemon.address, **options)
        self._results = SimpleQueue()
        self.client.start_stream(
            lambda result, error: self._results.put(error or result), headers=headers
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_stream(cancel_requests=True)
        self.client.close()

    def ask(self, text, sampling=None, flags=None, model="tiny", **options):
        feeds = {"text_input": np.array([text], object)}
        if sampling is not None:
            feeds["sampling_parameters"] = np.array([json.dumps(sampling)], object)
        feeds |= {name: np.array([value]) for name, value in (flags or {}).items()}
        self.client.async_stream_infer(model, triton_inputs(feeds), **options)

    def next(self):
        if isinstance(result := self._results.get(timeout=120), Exception):
            raise result
        return result

    def until_final(self):
        results = [self.next()]
        while not results[-1].get_response().parameters["triton_final_response"].bool_param:
            results.append(self.next())
        return results


def text_of(results):
    return b"".join(each.as_numpy("text_output")[0] for each in results).decode()


def running(daemon):
    return daemon.metric("stc_serving_running_sequences")


@contextmanager
def cancelling(daemon, sequences=1):
    """By the end of the block, so many sequences must have been cut short, and left no block."""

    def aborted():
        return daemon.metric("stc_serving_finished_sequences_total", reason="abort")

    before = aborted()
    yield
    wait_until(lambda: aborted() == before + sequences)
    assert running(daemon) == daemon.metric("stc_serving_kv_cache_usage_ratio") == 0
