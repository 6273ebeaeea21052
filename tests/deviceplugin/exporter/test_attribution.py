import grpc

from deviceplugin.exporter.attribution import STALE_AFTER_S
from deviceplugin.inventory.device_ids import id_of_card, id_of_npc_cluster, id_of_replica
from deviceplugin.kubelet.podresources import MAX_REPLY_BYTES
from npu.hardware.ids import ClusterId
from npu.hardware.spec import MIB
from tests.deviceplugin.wire import field
from tests.support.fake_pod_resources import claiming_pod, pod, reply

ONE_HOLDER = pod("web", "stream.com/npu-cluster", "cluster-6")


def test_a_reply_with_the_kubelets_field_numbers_names_the_holder(exporter, pod_resources):
    devices = field(2, field(1, b"stream.com/npu-cluster"), field(2, b"cluster-6"))
    container = field(3, field(1, b"main"), devices, field(3, b"\x00\x01"))
    pod_resources.answer = field(1, field(1, b"web"), field(2, b"team"), container)
    exporter.poll()
    (series,) = (x for x in exporter.scrape().samples if x.name == "stc_npu_allocation_info")
    assert series.labels == {
        "card": "1",
        "npc_cluster": "6",
        "resource": "stream.com/npu-cluster",
        "holder_namespace": "team",
        "holder_pod": "web",
        "holder_container": "main",
    }


def test_a_claimed_device_is_attributed_under_its_drivers_name(exporter, pod_resources):
    device = field(4, field(2, b"npu.stream.com"), field(3, b"node-1"), field(4, b"cluster-6"))
    container = field(3, field(1, b"main"), field(5, field(2, b"claim"), device))
    pod_resources.answer = field(1, field(1, b"web"), field(2, b"team"), container)
    pod_resources.answer += reply(claiming_pod("other-driver", "gpu.example.com", "card-0"))
    exporter.poll()
    page = exporter.scrape()
    assert page.holders() == page.holders(resource="npu.stream.com") == [(6, "web")]


def test_a_kubelet_that_has_yet_to_learn_its_pods_changes_nothing(exporter, pod_resources):
    pod_resources.answer = reply(ONE_HOLDER)
    exporter.poll()
    pod_resources.stop()
    pod_resources.answer = reply()
    pod_resources.start(age_s=0)
    exporter.poll()
    assert exporter.scrape().holders() == [(6, "web")]


def test_cards_clusters_and_shares_all_join_with_the_clusters_series(exporter, pod_resources):
    for resource, device_id, clusters in [
        ("stream.com/npu", id_of_card(1), [4, 5, 6, 7]),
        ("stream.com/npu-cluster", id_of_npc_cluster(ClusterId(1, 2)), [6]),
        ("stream.com/npu-shared", id_of_replica(0, 9), [0, 1, 2, 3]),
    ]:
        pod_resources.answer = reply(pod("web", resource, device_id))
        exporter.poll()
        page = exporter.scrape()
        assert page.holders(resource=resource) == [(number, "web") for number in clusters]
        for number in clusters:
            key = {"card": number // 4, "npc_cluster": number}
            assert page.holders(**key)
            assert page.values("stc_npu_cluster_healthy", **key) == [1]


def test_a_cards_series_neither_name_pods_nor_split_among_them(exporter, pod_resources):
    def physical(page):
        return [(x.name, x.labels) for x in page.samples if x.name != "stc_npu_allocation_info"]

    exporter.poll()
    idle = exporter.scrape()
    pod_resources.answer = reply(
        pod("a", "stream.com/npu-shared", "card-0-share-0"),
        pod("b", "stream.com/npu-shared", "card-0-share-1"),
    )
    exporter.poll()
    shared = exporter.scrape()
    assert shared.holders(npc_cluster=0) == [(0, "a"), (0, "b")]
    assert physical(shared) == physical(idle)
    # Prometheus would rename these, since it gives them to the exporter's own pod.
    assert not any({"pod", "namespace", "container"} & x.labels.keys() for x in shared.samples)


def test_repeated_and_foreign_devices_add_no_series(exporter, pod_resources):
    pod_resources.answer = reply(
        pod("twice", "stream.com/npu-shared", "card-0-share-0", "card-0-share-0", "card-0-share-1"),
        pod("other-vendor", "example.com/npu", "card-1"),
        pod("other-resource", "stream.com/npu-other", "card-1"),
        pod("other-id", "stream.com/npu", "GPU-1"),
    )
    exporter.poll()
    assert exporter.scrape().holders() == [(number, "twice") for number in range(4)]


def test_a_pods_name_stays_text(exporter, pod_resources):
    name = 'a"} 1\nstc_npu_cards 9\\'
    pod_resources.answer = reply(ONE_HOLDER | {"name": name})
    exporter.poll()
    assert exporter.scrape().holders() == [(6, name)]


def test_a_reply_over_grpcs_default_limit_is_read(exporter, pod_resources):
    pod_resources.answer = reply({"name": "x" * 5 * MIB}, ONE_HOLDER)
    exporter.poll()
    assert exporter.scrape().holders() == [(6, "web")]


def test_an_oversized_or_garbled_reply_costs_only_the_attribution(exporter, pod_resources):
    for answer in (reply({"name": "x" * MAX_REPLY_BYTES}, ONE_HOLDER), b"\xff rubbish"):
        pod_resources.answer = answer
        exporter.poll()
        page = exporter.scrape()
        assert page.values("stc_npu_attribution_error") == [1]
        assert page.values("stc_npu_attribution_age_seconds") == []
        assert page.values("stc_npu_healthy") == [1, 1]


def test_an_old_answer_shows_its_age_and_is_then_dropped(exporter, pod_resources, caplog):
    pod_resources.answer = reply(ONE_HOLDER)
    exporter.poll()
    pod_resources.stop()
    for age_s, holders in [(STALE_AFTER_S, [(6, "web")]), (STALE_AFTER_S + 1, [])]:
        exporter.now_s = 1000 + age_s
        exporter.poll()
        page = exporter.scrape()
        assert page.values("stc_npu_attribution_age_seconds") == [age_s]
        assert page.values("stc_npu_attribution_error") == [1]
        assert page.holders() == holders
    assert caplog.text.count("cannot ask") == 1

    pod_resources.start()
    exporter.poll()
    page = exporter.scrape()
    assert page.holders() == [(6, "web")]
    assert page.values("stc_npu_attribution_error") == [0]
    assert page.values("stc_npu_attribution_age_seconds") == [0]


def test_polls_back_off_while_the_kubelet_refuses_them(exporter, pod_resources, monkeypatch):
    monkeypatch.setattr("daemonkit.backoff.random.uniform", max)
    pod_resources.answer = lambda call: call.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too fast")
    assert [exporter.poll() for _ in range(4)] == [10, 20, 30, 30]
    pod_resources.answer = reply()
    assert exporter.poll() == 5
