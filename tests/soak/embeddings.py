"""The stock OpenAI client on an embedding model, with texts of every length."""

import asyncio

import numpy as np
import openai

from tests.soak.callers import UNANSWERED_S
from tests.soak.ledger import RefusalError
from tests.soak.workload import Case
from tests.support.serving import encoders

MODEL = "embedder"
_TEXTS = [("The quick brown fox. " * 9)[:length] for length in range(40)]
_LARGEST_BURST, _MOST_TEXTS = 8, 12


def put_embedder(root):
    encoders.write_embedder(root / MODEL / "1")


class Embeddings:
    """`bursts` and `reloads` are endless series, as those of `Events` are."""

    NAMES = frozenset({"embeddings", "embedding model reloaded"})

    def __init__(self, client, control, ledger, random):
        self._client, self._control, self._ledger, self._random = client, control, ledger, random
        self._expected = encoders.embeddings_of(_TEXTS, most=encoders.MAX_LENGTH)

    async def bursts(self):
        while True:
            count = self._random.randint(1, _LARGEST_BURST)
            await asyncio.gather(*(self._call() for _ in range(count)))
            yield "embeddings"

    async def reloads(self):
        while True:
            await self._ledger.reload(self._control, MODEL, UNANSWERED_S)
            yield "embedding model reloaded"

    async def _call(self):
        """One in five leaves early."""
        ledger, random = self._ledger, self._random
        numbers = random.choices(range(len(_TEXTS)), k=random.randint(1, _MOST_TEXTS))
        texts, sent_s = [_TEXTS[each] for each in numbers], ledger.clock()
        leaves = random.random() < 0.2
        try:
            async with asyncio.timeout(random.uniform(0, 0.02) if leaves else UNANSWERED_S):
                answer = await self._client.embeddings.create(
                    model=MODEL, input=texts, extra_body={"truncate": True}
                )
        except TimeoutError:
            if not leaves:
                ledger.problems.append(f"an embedding did not come in {UNANSWERED_S} s")
        except openai.APIError as error:
            refusal = RefusalError(str(getattr(error, "status_code", "")), error.message)
            ledger.refused("openai", Case(MODEL, {}), sent_s, refusal, has_deadline=False)
        else:
            ledger.endings["embedded"] += 1
            found, expected = np.array([x.embedding for x in answer.data]), self._expected[numbers]
            if found.shape != expected.shape or not np.allclose(found, expected, 0, 1e-5):
                ledger.problems.append(f"{texts} gave {found}, not {expected}")
