import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from npu.errors import DeviceError
from npu.hardware.access.holder import held_clusters
from npu.hardware.spec import MIB, STCP920
from tests.support.cards import make_cards, run_python
from tests.support.daemons import wait_until


def numbers(environ):
    return [int(held.id) for held in held_clusters(environ)]


def embedded_folder(tmp_dir):
    return tmp_dir / f"stream-npu-{os.geteuid()}"


def test_set_devices_narrows_the_clusters_and_keeps_id_order(tmp_path):
    environ = make_cards(tmp_path, 2)
    assert numbers(environ) == list(range(8))
    assert numbers(environ | {"STC_SET_DEVICES": "6, 1,6"}) == [1, 6]


def test_set_devices_never_widens_them(environ):
    with pytest.raises(DeviceError, match=r"cluster 4 of card 1, which is not here.* 0,1,2,3"):
        held_clusters(environ | {"STC_SET_DEVICES": "0,4"})


@pytest.mark.parametrize("setting", ["", "all", "-1", "0,", "0 1", "²"])
def test_malformed_set_devices_is_explained(environ, setting):
    with pytest.raises(DeviceError, match="STC_SET_DEVICES: expected cluster ids"):
        held_clusters(environ | {"STC_SET_DEVICES": setting})


@pytest.mark.parametrize("state_dir", [".", "missing"])
def test_a_pod_that_asked_for_no_card_is_told_how_to_ask(tmp_path, state_dir):
    with pytest.raises(DeviceError, match=r"no NPU card .* \{stream.com/npu: 1\}"):
        held_clusters({"STC_STATE_DIR": str(tmp_path / state_dir), "STC_SET_DEVICES": "0"})
    assert not list(tmp_path.iterdir())


def test_an_empty_state_dir_setting_gives_no_card(tmp_path):
    with pytest.raises(DeviceError, match="STC_STATE_DIR is empty"):
        held_clusters({"STC_STATE_DIR": "", "TMPDIR": str(tmp_path)})


def test_a_broken_cluster_is_left_out_with_a_warning(tmp_path, environ, caplog):
    (tmp_path / "card-0/cluster-1/identity.json").write_text("rubbish")
    assert numbers(environ) == [0, 2, 3]
    assert "cluster 1 of card 0 is unusable" in caplog.text
    with pytest.raises(DeviceError, match=r"cluster 1 of card 0 is unusable.*not valid JSON"):
        held_clusters(environ | {"STC_SET_DEVICES": "1"})


def test_the_embedded_card_is_made_on_first_use_and_is_private(tmp_path):
    assert [held.spec for held in held_clusters({"TMPDIR": str(tmp_path)})] == [STCP920] * 4
    assert embedded_folder(tmp_path).stat().st_mode & 0o777 == 0o700


def test_processes_that_start_together_all_get_the_whole_embedded_card(tmp_path):
    def count_clusters(_):
        return run_python({"TMPDIR": str(tmp_path)}, "print(len(held_clusters(os.environ)))")

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(count_clusters, range(6))) == ["4"] * 6


def test_the_embedded_card_returns_after_tmp_is_cleaned(tmp_path):
    environ = {"TMPDIR": str(tmp_path)}
    held_clusters(environ)
    shutil.rmtree(embedded_folder(tmp_path))
    held_clusters(environ)
    assert (embedded_folder(tmp_path) / "card-0/cluster-0/holders/slot-0").exists()


@pytest.mark.parametrize("notices", ["health", "free_bytes"])
def test_a_holder_restores_its_embedded_card_with_its_reservations(tmp_path, notices):
    cluster = held_clusters({"TMPDIR": str(tmp_path)})[0]
    cluster.reserve(MIB, "weights")
    shutil.rmtree(embedded_folder(tmp_path))
    getattr(cluster, notices)()
    assert not cluster.health().problem
    script = "print(held_clusters(os.environ)[0].free_bytes())"
    assert int(run_python({"TMPDIR": str(tmp_path)}, script)) == STCP920.ddr_bytes - MIB


def test_a_nodes_deleted_card_is_dead_until_it_is_back(tmp_path):
    cluster = held_clusters(make_cards(tmp_path, 1))[0]
    shutil.rmtree(tmp_path / "card-0")
    assert "identity.json" in cluster.health().problem
    make_cards(tmp_path, 1)
    wait_until(lambda: not cluster.health().problem)
    cluster.reserve(MIB, "weights")


def test_the_embedded_card_needs_neither_root_nor_a_home(public_tmp):
    script = "os.setuid(12345); print(len(held_clusters(os.environ)))"
    assert run_python({"TMPDIR": str(public_tmp), "HOME": "/nonexistent"}, script) == "4"


def assert_refused_and_untouched(tmp_dir):
    with pytest.raises(DeviceError, match="not a private folder of yours"):
        held_clusters({"TMPDIR": str(tmp_dir)})
    assert not list(embedded_folder(tmp_dir).iterdir())


def test_the_embedded_card_refuses_a_planted_link(tmp_path):
    (tmp_path / "elsewhere").mkdir(mode=0o700)
    embedded_folder(tmp_path).symlink_to("elsewhere")
    assert_refused_and_untouched(tmp_path)


def test_the_embedded_card_refuses_a_folder_open_to_others(tmp_path):
    embedded_folder(tmp_path).mkdir()
    embedded_folder(tmp_path).chmod(0o777)
    assert_refused_and_untouched(tmp_path)


def test_the_embedded_card_refuses_another_users_folder(public_tmp):
    embedded_folder(public_tmp).mkdir(mode=0o700)
    os.chown(embedded_folder(public_tmp), 12345, 12345)
    assert_refused_and_untouched(public_tmp)


def test_an_unusable_tmpdir_is_explained(tmp_path):
    with pytest.raises(DeviceError, match="set TMPDIR to a folder that you can write"):
        held_clusters({"TMPDIR": str(tmp_path / "missing")})
