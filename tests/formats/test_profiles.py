"""A profile that an earlier release recorded, beside the summary that it printed then."""

import json
from pathlib import Path

from tests.support.daemons import only_error, stc

PROFILE = Path(__file__).with_name("profile-1.stcp")


def test_an_old_profile_gives_its_summary():
    summary = json.loads(stc("prof", "summary", PROFILE, "--json").stdout)
    assert summary == json.loads(PROFILE.with_suffix(".json").read_text())


def test_an_old_profile_says_why_it_has_no_operators():
    assert "record it again" in only_error(stc("prof", "detail", PROFILE, "--by", "operator"))
