import json
import re

import pytest

from npu.hardware.faults.injection import HealthPolicy, write_policy
from npu.hardware.faults.records import TRAITS
from npu.hardware.spec import STCP920
from tests.support.daemons import only_error, stc
from tests.support.paths import REPOSITORY


@pytest.fixture(autouse=True)
def node(use_card):
    write_policy(use_card(STCP920), HealthPolicy(hold_s=0))


def test_faults_are_injected_listed_and_cleared():
    assert stc("fault", "list").stdout == "no faults\n"
    assert stc("fault", "inject", "ecc-correctable", "--cluster", "2", "--count", "3").stdout == (
        "cluster 2 of card 0: WORK [3 correctable ECC errors]\n"
    )
    injected = stc("fault", "inject", "overheat", "--card", "0", "--duration", "3600").stdout
    assert injected.count("DEAD: the card overheated [overheat, over in 3") == 4
    listed = json.loads(stc("fault", "list", "--json").stdout)
    assert [(each["cluster"], each["faults"][0]["kind"]) for each in listed] == [
        (cluster, "overheat") for cluster in range(4)
    ]
    assert "DEAD" not in stc("fault", "clear").stdout


def test_clearing_says_what_still_needs_a_reset():
    stc("fault", "inject", "ecc-uncorrectable", "--cluster", "1")
    assert "stc smi -r -i 0" in stc("fault", "clear").stdout
    stc("smi", "-r", "-i", "0")
    assert stc("fault", "list").stdout == "no faults\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inject hang", "with --card or --cluster"),
        ("inject hang --card 0 --cluster 1", "not both"),
        ("clear --cluster 9", "there is no card 2"),
    ],
)
def test_a_mistake_gets_a_clear_error(command, message):
    assert message in only_error(stc("fault", *command.split()))


def test_the_docs_give_each_fault_s_scope_and_recovery():
    page = (REPOSITORY / "docs/kubernetes/faults.md").read_text()
    rows = re.findall(r"^\| `([a-z-]+)` \| (cluster|card) \|.*\| (Reset|Automatic) \|$", page, re.M)
    assert rows == [
        (
            kind,
            "card" if traits.takes_card else "cluster",
            "Reset" if traits.needs_reset else "Automatic",
        )
        for kind, traits in TRAITS.items()
    ]
