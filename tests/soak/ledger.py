"""What has happened in a soak, and whether each reply was one that it allows."""

import json
import math
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial

from tests.support.onnx_models import TOLERANCE, relative_error


class RefusalError(Exception):
    """An error from the daemon. On a stream it has a message but no status."""

    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status, self.message = status, message

    def says(self, words, *statuses):
        return words in self.message and self.status in (None, *statuses)


class Ledger:
    def __init__(self, clock=time.monotonic):
        self.answers, self.endings, self.events = Counter(), Counter(), Counter()
        self.problems, self.allowed_log = [], Counter()
        self.joined_batches = False
        self.worst_error = self.longest_s = 0.0
        self.clock = clock
        self._excused_until = {}

    @contextmanager
    def excusing(self, what):
        """The "card", or the model so named, may be missing for requests that overlap the block."""
        self._excused_until[what] = math.inf
        try:
            yield
        finally:
            self._excused_until[what] = self.clock()

    async def reload(self, control, model, timeout_s):
        with self.excusing(model):
            await control.unload_model(model, client_timeout=timeout_s)
            await control.load_model(model, client_timeout=timeout_s)

    def unexplained(self, log):
        """Its lines, but for one warning for each count of a message in `allowed_log`."""
        allowed, lines = self.allowed_log.copy(), []
        for line in log.splitlines():
            with suppress(json.JSONDecodeError):
                entry = json.loads(line)
                if entry["level"] == "warning" and allowed[entry["message"]]:
                    allowed[entry["message"]] -= 1
                    continue
            lines.append(line)
        return lines

    def answered(self, way, case, sent_s, version, outputs):
        self.answers[way, case.model] += 1
        self.endings["answered"] += 1
        self.longest_s = max(self.longest_s, self.clock() - sent_s)
        if not self._is_right(outputs, case.expected.get(version), case.precision):
            self.problems.append(f"{way}: {case.model} {version} gave {outputs} for {case.feeds}")

    def refused(self, way, case, sent_s, refusal, has_deadline):
        if ending := self._explanation(case, sent_s, refusal, has_deadline):
            self.endings[ending] += 1
        else:
            self.problems.append(f"{way}: nothing explains that {case.model} said {refusal}")

    def _is_right(self, outputs, expected, precision):
        if expected is None or _forms(outputs) != _forms(expected):
            return False
        for name, wanted in expected.items():
            error = relative_error(outputs[name], wanted)
            if not error <= (TOLERANCE[precision] if wanted.dtype.kind == "f" else 0):
                return False
            self.worst_error = max(self.worst_error, error)
        return True

    def is_excused(self, what, since_s):
        return since_s <= self._excused_until.get(what, -math.inf)

    def _explanation(self, case, sent_s, refusal, has_deadline):
        is_excused = partial(self.is_excused, since_s=sent_s)
        if case.refusal and refusal.says(*case.refusal):
            return "bad input refused"
        if is_excused("card") and refusal.says("is dead", "UNAVAILABLE", "503"):
            return "card dead"
        if is_excused(case.model) and refusal.says("unknown model", "NOT_FOUND", "404"):
            return "model unloaded"
        expired = refusal.says("waited for its timeout", "UNAVAILABLE", "503")
        if has_deadline and (expired or refusal.status == "DEADLINE_EXCEEDED"):
            return "past its deadline"
        return None


def _forms(tensors):
    return {name: (each.dtype, each.shape) for name, each in tensors.items()}
