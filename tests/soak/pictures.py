"""Good and bad image files for a classifier, whose decoding processes are killed and stopped."""

import asyncio
import base64
import os
import signal
from contextlib import suppress
from itertools import cycle

import numpy as np
import openai

from tests.soak import gauges
from tests.soak.callers import UNANSWERED_S
from tests.soak.ledger import RefusalError
from tests.soak.workload import Case
from tests.support import images

MODEL = "pets"
_LARGEST_BURST, _MOST_IMAGES = 6, 4
_HARMS = {signal.SIGKILL: "got signal 9 (Killed)", signal.SIGSTOP: "was stopped"}
_BURSTS_PER_HARM = 10


def put_classifier(root):
    images.write_classifier(root / MODEL / "1")


class Pictures:
    """`bursts` and `reloads` are endless series, as those of `Events` are."""

    NAMES = frozenset({"images", "decoding process harmed", "image model reloaded"})

    def __init__(self, daemon, client, control, ledger, random):
        self._pid, self._url = daemon.process.pid, f"http://{daemon.http_address}/classify"
        self._client, self._control, self._ledger, self._random = client, control, ledger, random
        self._good = [(x, images.probabilities_of(x)) for x in images.good_files().values()]
        self._bad = [file for file, _ in images.bad_files().values()]
        self.spares_decoders = False

    async def bursts(self):
        """A process is harmed once in a burst, so no file can lose two, and none may notice."""
        for harm in cycle(_HARMS.items()):
            for number in range(_BURSTS_PER_HARM):
                calls = [self._call() for _ in range(self._random.randint(1, _LARGEST_BURST))]
                harms = number == 1 and not self.spares_decoders
                await asyncio.gather(*calls, *([self._harm(*harm)] if harms else ()))
                yield "decoding process harmed" if harms else "images"

    async def reloads(self):
        while True:
            await self._ledger.reload(self._control, MODEL, UNANSWERED_S)
            yield "image model reloaded"

    async def _harm(self, signal_number, logged):
        decoders = gauges.workers_of(self._pid, b"decoding")
        await asyncio.sleep(self._random.uniform(0, 0.01))
        for pid in decoders:
            self._ledger.allowed_log[f"process {pid} has ended: a worker process {logged}"] += 1
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)

    async def _call(self):
        """One in four has a bad file, and one in five leaves early."""
        ledger, random = self._ledger, self._random
        chosen = random.choices(self._good, k=random.randint(1, _MOST_IMAGES))
        files, is_bad, leaves = (
            [x for x, _ in chosen],
            random.random() < 0.25,
            random.random() < 0.2,
        )
        if is_bad:
            files.insert(random.randint(0, len(files)), random.choice(self._bad))
        body = {"model": MODEL, "input": [base64.b64encode(each).decode() for each in files]}
        sent_s = ledger.clock()
        try:
            async with asyncio.timeout(random.uniform(0, 0.02) if leaves else UNANSWERED_S):
                answer = await self._client.post(self._url, cast_to=object, body=body)
        except TimeoutError:
            if not leaves:
                ledger.problems.append(f"images were not classified in {UNANSWERED_S} s")
        except openai.APIError as error:
            refusal = RefusalError(str(getattr(error, "status_code", "")), error.message)
            case = Case(MODEL, {}, refusal=("image", "400") if is_bad else None)
            ledger.refused("openai", case, sent_s, refusal, has_deadline=False)
        else:
            ledger.endings["image classified"] += 1
            found, expected = [x["probs"] for x in answer["data"]], [x for _, x in chosen]
            if is_bad or not np.allclose(found, expected, 1e-4, 1e-5):
                ledger.problems.append(f"images gave {found}, not {expected}")
