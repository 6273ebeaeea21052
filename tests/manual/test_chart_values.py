"""The chart takes every value that the manual sets, and each one changes what it renders."""

import re
from functools import cache

import pytest
import yaml

from tests.support.chart import render
from tests.support.manuals import PAGES, code_blocks
from tests.support.paths import CHART

KEYS = yaml.safe_load((CHART / "values.yaml").read_text()).keys()
FLAGS = {
    f"{flag}={value}"
    for page in PAGES
    for flag, value in re.findall(r"(--set(?:-file)?) '?([^\s'`]+)", page.read_text())
}
FILES = {
    f"{page.name}:{line}": values
    for page in PAGES
    if page.name != "dra.md"  # Its block is for the plugin's own file.
    for line, text in code_blocks(page, "yaml")
    if (values := yaml.safe_load(text)).keys() <= KEYS
}


@cache
def by_default():
    return render({})


def test_the_manuals_values_are_found():
    assert "--set=dra.enabled=true" in FLAGS
    assert {"chart.md", "operating.md"} <= {name.partition(":")[0] for name in FILES}


@pytest.mark.parametrize("flag", sorted(FLAGS))
def test_a_flag_has_an_effect(flag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ca.pem").write_text("-----BEGIN CERTIFICATE-----\nAA==\n-----END CERTIFICATE-----")
    assert render({}, "npu", flag) != by_default()


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_values_has_an_effect(name):
    assert render(FILES[name]) != by_default()
