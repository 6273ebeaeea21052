"""Exponential back-off with jitter."""

import random


class Backoff:
    """Delays double up to a limit. The jitter keeps many clients from retrying all at once.

    It also serves as the `wait` of a tenacity retry.
    """

    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s, self._longest_s = first_s, longest_s
        self._next_s = first_s

    def __call__(self, _retry_state: object) -> float:
        return self.next_s()

    def next_s(self) -> float:
        wait_s, self._next_s = self._next_s, min(2 * self._next_s, self._longest_s)
        return wait_s * random.uniform(0.5, 1)

    def reset(self) -> None:
        self._next_s = self._first_s
