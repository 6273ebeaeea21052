"""The stock OpenAI client on a language model whose KV cache is too small for all its callers."""

import asyncio
from contextlib import asynccontextmanager

import openai

from tests.soak.callers import UNANSWERED_S
from tests.soak.ledger import RefusalError
from tests.soak.workload import Case
from tests.support.serving.generating import put_language_model

MODEL = "writer"
_CASE = Case(MODEL, {})
# Each letter is two tokens. The long ones share the blocks of their start.
_PROMPTS = [f"{'é' * length}{length}" for length in (1, 4, 20, 35, 36, 65)]
_TOKENS = 100
_LARGEST_BURST = 8


def put_writer(root):
    put_language_model(root, MODEL, kv_cache_tokens=512)


@asynccontextmanager
async def streaming(daemon, control, ledger, random):
    url = f"http://{daemon.http_address}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        streams = Streams(client, control, ledger, random)
        await streams.learn_answers()
        yield streams


class Streams:
    """`bursts` and `reloads` are endless series, as those of `Events` are."""

    NAMES = frozenset({"streams", "language model reloaded"})

    def __init__(self, client, control, ledger, random):
        self.client, self._control, self._ledger, self._random = client, control, ledger, random
        self._expected = []

    async def learn_answers(self):
        """Each prompt's tokens, when it is alone on a healthy card."""
        for prompt in _PROMPTS:
            self._expected.append(tokens := [])
            await self._read(prompt, tokens, _TOKENS)
            assert len(tokens) == _TOKENS

    async def bursts(self):
        while True:
            count = self._random.randint(1, _LARGEST_BURST)
            await asyncio.gather(*(self._call() for _ in range(count)))
            yield "streams"

    async def reloads(self):
        while True:
            await self._ledger.reload(self._control, MODEL, UNANSWERED_S)
            yield "language model reloaded"

    async def _call(self):
        """One in three leaves early. However a stream ends, what it has given must be right."""
        ledger, random, tokens = self._ledger, self._random, []
        number, sent_s = random.randrange(len(_PROMPTS)), ledger.clock()
        wanted = random.choice([random.randrange(_TOKENS), _TOKENS, _TOKENS])
        try:
            async with asyncio.timeout(UNANSWERED_S):
                await self._read(_PROMPTS[number], tokens, wanted)
        except TimeoutError:
            ledger.problems.append(f"a stream did not end in {UNANSWERED_S} s")
        except openai.APIError as error:
            status = getattr(error, "status_code", None)  # None in mid-stream.
            refusal = RefusalError(status and str(status), error.message)
            ledger.refused("openai", _CASE, sent_s, refusal, has_deadline=False)
        else:
            ledger.endings["streamed" if wanted == _TOKENS else "stream abandoned"] += 1
            if len(tokens) < wanted:
                ledger.problems.append(f"a stream ended after {len(tokens)} tokens, with no error")
        if tokens != self._expected[number][: len(tokens)]:
            ledger.problems.append(f"prompt {number} gave {tokens}, not {self._expected[number]}")

    async def _read(self, prompt, tokens, wanted):
        settings = {"temperature": 0, "logprobs": 0, "extra_body": {"ignore_eos": True}}
        async with await self.client.completions.create(
            model=MODEL, prompt=prompt, max_tokens=_TOKENS, stream=True, **settings
        ) as chunks:
            async for chunk in chunks:
                tokens += chunk.choices[0].logprobs.tokens
                if wanted <= len(tokens) < _TOKENS:
                    break
