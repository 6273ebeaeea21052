"""What can be checked without promtool, which tests/chart/test_monitoring.py runs."""

import re
from pathlib import Path

import pytest
import yaml

from helm.dashboards.serving import FAILURES
from serving.errors import Outcome
from tests.support.manuals import DOCS
from tests.support.paths import CHART

GROUPS = yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"]}
CASES = yaml.safe_load(Path(__file__).with_name("alert_cases.yaml").read_text())["tests"]


def test_the_runbook_has_an_entry_for_each_alert_with_its_severity_and_wait():
    runbook = (DOCS / "kubernetes/runbook.md").read_text()
    entries = re.findall(r"^## (\w+)\n\n(\w+), after `(\w+)`", runbook, re.MULTILINE)
    assert entries == [
        (name, rule["labels"]["severity"].title(), rule["for"]) for name, rule in ALERTS.items()
    ]
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/kubernetes/runbook.md#{name.lower()}"


@pytest.mark.parametrize("alert", ALERTS)
def test_promtool_has_cases_in_which_it_fires_and_does_not(alert):
    checks = [check for case in CASES for check in case["alert_rule_test"]]
    assert {"exp_alerts" in each for each in checks if each["alertname"] == alert} == {True, False}


def test_the_alert_and_the_dashboard_count_the_same_outcomes_as_errors():
    assert f'outcome=~"{FAILURES}"' in ALERTS["NPUServingErrors"]["expr"]
    assert set(FAILURES.split("|")) < set(Outcome)
