"""Every one of ONNX's node tests passes, but for those that `not_passing.txt` lists."""

from pathlib import Path

import pytest

from tests.conformance.node_cases import Verdict, cases, judge
from tests.support.paths import REPOSITORY

pytestmark = pytest.mark.slow

LINES = Path(__file__).with_name("not_passing.txt").read_text().splitlines()
NOT_PASSING = dict(line.split()[::-1] for line in LINES if line and not line.startswith("#"))


@pytest.mark.parametrize("name", cases())
def test_case(name):
    verdict, reason = judge(cases()[name])
    assert verdict is not Verdict.WRONG, reason
    expected = NOT_PASSING.get(name, Verdict.PASSED)
    # Whether rounding misses a tolerance depends on the CPU's vector width.
    assert verdict == expected or (expected, verdict) == (Verdict.ROUNDING, Verdict.PASSED), reason


def test_the_list_has_only_cases_that_exist():
    assert NOT_PASSING.keys() <= cases().keys()


def test_the_manual_has_the_count():
    page = (REPOSITORY / "docs/reference/operators.md").read_text()
    assert f"{len(cases()) - len(NOT_PASSING):,} of the {len(cases()):,}" in page
