"""Waits between attempts."""

import random


class Backoff:
    """They double up to a limit, and are spread so that daemons do not all return at once."""

    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s, self._longest_s = first_s, longest_s
        self._next_s = first_s

    def next_s(self) -> float:
        wait_s, self._next_s = self._next_s, min(2 * self._next_s, self._longest_s)
        return wait_s * random.uniform(0.5, 1)

    def reset(self) -> None:
        self._next_s = self._first_s
