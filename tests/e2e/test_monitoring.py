"""The metrics pages of real pods."""

from tests.e2e.examples import card_of
from tests.e2e.kubectl import TIMEOUT_S, wait_for
from tests.e2e.release import NAME, SHARED_CARD, samples
from tests.support.commands import run

EXPORTER_PORT, DAEMON_PORT = 9836, 8002


def series(node, name, **labels):
    found = samples(node.pod("exporter").metrics_page(EXPORTER_PORT), name)
    return [sample for sample in found if labels.items() <= sample.labels.items()]


def reading(node, name, card):
    (sample,) = series(node, name, card=str(card))
    return sample.value


def test_the_exporter_names_a_cards_holder_and_follows_its_load(workloads, drill, drill_node):
    node, card = drill_node, card_of(drill)

    def allocations():
        return series(node, "stc_npu_allocation_info", holder_pod=drill.name)

    def utilisation(card):
        return reading(node, "stc_npu_host_utilisation_ratio", card)

    held = wait_for("the holder's name", allocations)
    fields = ("card", "resource", "holder_namespace", "holder_container")
    assert {tuple(each.labels[field] for field in fields) for each in held} == {
        (str(card), "stream.com/npu", workloads.name, "drill")
    }
    # The drill runs on one cluster at a time, so its card's mean is at most a quarter.
    wait_for("a busy card", lambda: utilisation(card) > 0.1)
    assert utilisation(SHARED_CARD) < 0.01

    workloads.kubectl("delete", "deployment", "drill")
    wait_for("an idle card", lambda: utilisation(card) < 0.01)
    wait_for("the holder's name to go", lambda: not allocations())


def test_the_exporter_shows_a_fault(release, break_card):
    node = release.nodes()[0]
    assert reading(node, "stc_npu_healthy", SHARED_CARD) == 1
    break_card(node, SHARED_CARD, "overheat")
    wait_for("an unhealthy card", lambda: reading(node, "stc_npu_healthy", SHARED_CARD) == 0)


def test_promtool_accepts_every_page(release):
    release.helm("test", NAME, f"--timeout={TIMEOUT_S}s")  # So that there are requests to count.
    for component, port in (("exporter", EXPORTER_PORT), ("serving", DAEMON_PORT)):
        for pod in release.pods(component):
            page = pod.metrics_page(port)
            assert "stc_" in page
            run("promtool", "check", "metrics", stdin=page)
