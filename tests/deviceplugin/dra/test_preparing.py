"""The kubelet's calls, about claims in a real API server."""

import json
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from deviceplugin.dra import protocol
from npu.hardware.faults.injection import inject
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from tests.deviceplugin.container import run_in_container
from tests.deviceplugin.dra.node import DRIVER, RESERVE
from tests.support.cards import other_process
from tests.support.control_plane import NODES
from tests.support.daemons import STC, only_error, stc, wait_until
from tests.support.fake_kubelet import PATIENCE_S

pytestmark = pytest.mark.slow

HOLD = "held = held_clusters(os.environ)"


def holder(node, npc_cluster):
    return other_process(
        {"STC_STATE_DIR": str(node.state_dir), "STC_SET_DEVICES": npc_cluster}, HOLD
    )


def test_a_container_sees_only_its_claimed_npc_clusters(node, tmp_path):
    with node.running():
        info = node.call(protocol.GET_INFO)
        assert (info.type, info.name) == ("DRAPlugin", DRIVER)
        prepared = node.prepare(node.claim("cluster-5", "cluster-7"))
    given = [(d.pool_name, d.device_name, d.request_names) for d in prepared.devices]
    assert given == [(node.name, "cluster-5", ["npu"]), (node.name, "cluster-7", ["npu"])]
    shown = run_in_container(node.container(prepared), tmp_path / "root", [STC, "smi", "--json"])
    (card,) = json.loads(shown.stdout)["cards"]
    assert [each["npc_cluster"] for each in card["clusters"]] == [5, 7]


def test_a_claim_finds_nothing_of_the_one_before(node, monkeypatch):
    monkeypatch.setattr("deviceplugin.plugin._POLLS_PER_MAINTENANCE", 10**6)
    earlier, note = node.claim("card-0"), node.state_dir / "card-0/cluster-2/holders/note"
    with node.running():
        node.prepare(earlier)
        note.touch()
        node.unprepare(earlier)
        assert not note.exists()
        note.touch()
        assert node.prepare(node.claim("cluster-2")).devices
        assert not note.exists()


def test_both_calls_can_be_repeated_across_a_restart_and_leave_nothing(node):
    claim = node.claim("card-0")
    with node.running():
        first = node.prepare(claim)
        assert first.devices
    assert not node.socket.exists()
    with node.running():
        assert "still holds card-0" in node.prepare(node.claim("cluster-0")).error
        assert node.prepare(claim) == first
        node.delete(claim)
        assert [node.unprepare(claim).error for _ in range(2)] == ["", ""]
    assert not node.cdi_files()
    assert not list(node.state_dir.glob("dra/claims/*"))


@pytest.mark.parametrize(
    ("first", "second"), [("card-0", "cluster-2"), ("cluster-2", "card-0"), ("card-0", "card-0")]
)
def test_an_overlapping_claim_waits_until_the_first_is_unprepared(node, first, second):
    earlier, later = node.claim(first), node.claim(second)
    with node.running():
        node.prepare(earlier)
        assert f"another claim still holds {first}" in node.prepare(later).error
        assert len(node.cdi_files()) == 1
        node.unprepare(earlier)
        wait_until(lambda: not node.prepare(later).error)


def test_of_simultaneous_claims_for_one_device_one_gets_it(node):
    claims = [node.claim("card-0") for _ in range(4)]
    with node.running(), ThreadPoolExecutor(4) as pool:
        assert sum(not each.error for each in pool.map(node.prepare, claims)) == 1


def test_a_claim_on_a_card_that_was_removed_can_still_be_unprepared(node):
    claim = node.claim("card-1")
    with node.running():
        node.prepare(claim)
    with node.running(cards=1):
        assert "card-1 is not on a card" in node.prepare(claim).error
        assert not node.unprepare(claim).error
    assert not node.cdi_files()


def test_admin_access_shares_a_device(node):
    label = {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
    node.api.patch("/api/v1/namespaces/default", label)
    claims = [node.claim("card-0", adminAccess=admin or None) for admin in (True, False, True)]
    with node.running():
        assert [node.prepare(claim).error for claim in claims] == [""] * 3


def test_a_bad_claim_fails_alone_and_says_why(node):
    own_config = RESERVE | {"source": "FromClaim"}
    bad = [
        (node.claim("card-9"), "card-9 is not on a card with `mode: dra`"),
        (node.claim("card-0", pool="elsewhere"), "has no device of node"),
        (node.claim("card-0", driver="gpu.example.org"), "has no device of node"),
        (node.claim("card-0") | {"uid": "../../escape"}, "was deleted"),
        ({"namespace": "default", "name": "missing", "uid": "1"}, "was deleted"),
        (node.claim("card-0", config=[own_config]), "takes no opaque parameters"),
    ]
    good = node.claim("card-0")
    with node.running():
        answers = node.call(protocol.PREPARE, claims=[*(claim for claim, _ in bad), good]).claims
        assert "not the UID" in node.unprepare({"uid": "../../escape"}).error
    for claim, reason in bad:
        assert reason in answers[claim["uid"]].error
    assert answers[good["uid"]].devices
    assert len(node.cdi_files()) == 1


@pytest.mark.parametrize(
    ("runtime", "has_cdi"),
    [
        ("containerd://1.6.20~ds1", False),
        ("containerd://1.7.1", False),
        ("containerd://1.7.24~ds1", True),
        ("containerd://2.1.4-k3s1", True),
        ("cri-o://1.34.0", True),
    ],
)
def test_a_runtime_without_cdi_is_named(node, runtime, has_cdi):
    status = {"status": {"nodeInfo": {"containerRuntimeVersion": runtime}}}
    node.api.patch(f"{NODES}/{node.name}/status", status)
    with node.running():
        error = node.prepare(node.claim("card-0")).error
    assert not error if has_cdi else f'"{runtime}", has no CDI' in error


def test_lost_cdi_files_come_back_at_the_start_and_while_running(node):
    with node.running():
        node.prepare(node.claim("card-0"))
    (path,) = node.cdi_files()
    content = path.read_text()
    shutil.rmtree(node.cdi_dir)
    with node.running():
        for lose in (path.unlink, lambda: path.write_text("{")):
            wait_until(lambda: path.exists() and path.read_text() == content)
            lose()
        wait_until(lambda: path.read_text() == content)


def test_an_unwritable_cdi_folder_fails_the_claim_until_it_is_mended(node):
    claim = node.claim("card-0")
    node.cdi_dir.touch()
    with node.running():
        assert f"cannot write {node.cdi_dir}" in node.prepare(claim).error
        node.cdi_dir.unlink()
        assert not node.prepare(claim).error


def test_a_deleted_claim_is_swept_once_no_process_uses_it(node):
    used, idle, alive = node.claim("card-0"), node.claim("cluster-4"), node.claim("cluster-5")
    with node.running():
        node.call(protocol.PREPARE, claims=[used, idle, alive])
        with holder(node, "0"):
            node.delete(used)
            node.delete(idle)
            wait_until(lambda: len(node.cdi_files()) < 3)
            assert "still holds card-0" in node.prepare(node.claim("card-0")).error
        wait_until(lambda: len(node.cdi_files()) == 1)
    assert alive["uid"] in node.cdi_files()[0].name


def test_a_card_that_is_still_held_in_its_old_mode_is_not_given(node):
    with node.running(cards=0, before=[{"count": 1}]):
        pass
    with holder(node, "0"), node.running(cards=1):
        assert "card-0 is not free yet" in node.prepare(node.claim("card-0")).error


def test_the_health_stream_has_every_device_and_follows_a_fault(node):
    method = protocol.WATCH_HEALTH
    with node.running(cards=1), node.channel() as channel:
        watch = channel.unary_stream(method.path, response_deserializer=method.response.FromString)
        reports = watch(b"", timeout=PATIENCE_S)
        assert [each.health for each in next(reports).devices] == [1] * 5
        inject(node.state_dir, Kind.ECC_UNCORRECTABLE, ClusterId(0, 2), time.time_ns())
        sick = next(filter(None, ([d for d in r.devices if d.health == 2] for r in reports)))
    assert [each.device.device_name for each in sick] == ["card-0", "cluster-2"]
    assert "ECC" in sick[0].message


def test_the_probe_passes_with_only_dra_cards_and_fails_once_the_driver_is_killed(node):
    def probe():
        folders = "--kubelet-dir", node.kubelet.folder, "--registry-dir", node.socket.parent
        return stc("plugin", "--probe", *folders)

    with node.running():
        node.socket.unlink()
        node.call(protocol.GET_INFO)
        assert probe().returncode == 0
    assert "no socket" in only_error(probe())
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(node.socket))
    assert "the DRA driver does not answer" in only_error(probe())
    with node.running():
        assert probe().returncode == 0


def test_after_an_uninstall_the_driver_stays_for_the_daemons_claim(node, caplog):
    claim = node.claim("card-1", config=[RESERVE])
    caplog.set_level("INFO")

    def unprepare_late():
        wait_until(lambda: "the plugin is uninstalled" in caplog.text)
        return node.unprepare(claim)

    with ThreadPoolExecutor(1) as pool:
        with node.running(dra={"reservedCards": 1, "daemonSet": "default/gone"}):
            assert not node.prepare(claim).error
            late = pool.submit(unprepare_late)
        assert not late.result().error
    assert not node.cdi_files()
    assert not (node.state_dir / "dra").exists()
