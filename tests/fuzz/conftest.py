"""Each fuzzer is one test, of a few cases. `make fuzz` gives it ten minutes."""

import faulthandler
import itertools
import os
import random
import sys
import time
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

_CASES_IN_A_ROUND = 500
_HANG_S = 120


@pytest.fixture
def fuzz(capsys):
    """`fuzz(case, strategy, quick=N)` calls `case` on values of the strategy.

    `case` gives a word for how far its input came, such as "refused by the verifier". `fuzz` gives
    the count of each word, so that a test can show that its mutations reach what they aim at.
    """

    def run(case, strategy, quick):
        reached = Counter()

        def watched(value):
            # Native code that hangs never lets a Python signal handler run.
            faulthandler.dump_traceback_later(_HANG_S, exit=True, file=sys.__stderr__)
            try:
                reached[case(value)] += 1
            finally:
                faulthandler.cancel_dump_traceback_later()

        if not (seconds := float(os.environ.get("FUZZ_SECONDS", 0))):
            _round(watched, strategy, quick, 0)
            return reached
        start, first = time.monotonic(), int(os.environ.get("FUZZ_SEED", random.getrandbits(32)))
        for number in itertools.count(first):
            print(f"FUZZ_SEED={number}")
            _round(watched, strategy, min(_CASES_IN_A_ROUND, 5 * quick), number)
            if (passed := time.monotonic() - start) >= seconds:
                break
        with capsys.disabled():
            print(f"\n{reached.total()} cases in {passed:.0f} s: {dict(reached.most_common())}")
        return reached

    return run


def _round(case, strategy, cases, number):
    @seed(number)
    @settings(
        max_examples=cases,
        derandomize=False,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def check(value):
        case(value)

    check()
