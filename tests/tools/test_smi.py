import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from npu.hardware.holder import held_clusters
from npu.hardware.spec import MIB
from npu.tools.smi import summary
from tests.hardware.cards import ONE_RUN, make_cards, other_process


@pytest.fixture
def environ(tmp_path):
    return make_cards(tmp_path, 2)


def rows(text):
    """The cells of every table row, by the row's first cell."""
    lines = (line for line in text.splitlines() if line.startswith("| "))
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: row[1:] for row in cells}


def stc_smi(environ):
    command = [Path(sys.executable).with_name("stc"), "smi"]
    return subprocess.run(command, env=environ, capture_output=True, text=True)


def test_one_busy_cluster_is_a_quarter_of_its_card(environ, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    cluster = held_clusters(environ)[5]
    cluster.reserve(30 * MIB, "weights")
    cluster.record(**ONE_RUN | {"busy_ns": 20 * 10**9})
    table = rows(summary(environ))
    assert table["cluster 5"] == ["WORK", "30 MiB", "100 MiB", "100%", "20.00 s"]
    assert table["card 1  STCP920"] == ["4/4", "30 MiB", "400 MiB", "25%", "20.00 s"]
    assert table["card 0  STCP920"] == ["4/4", "0 B", "400 MiB", "0%", "0.00 s"]


def test_a_process_is_listed_for_as_long_as_it_lives(environ):
    script = """
        sys.argv = ["/app/server.py", "--token=secret"]
        for cluster in held_clusters(os.environ):
            cluster.reserve(MIB, "weights")
    """
    with other_process(environ | {"STC_SET_DEVICES": "1,6"}, script) as process:
        text = summary(environ)
        assert rows(text)["server.py"][1:] == ["1 6", str(process.pid), "2 MiB"]
        assert "secret" not in text
    assert "none" in rows(summary(environ))


def test_a_hostile_name_stays_text_within_80_columns(environ):
    script = r"sys.argv = ['[red]\x1b[2J\n:smile:' + 'x' * 200]; held_clusters(os.environ)"
    with other_process(environ, script):
        text = summary(environ)
    assert "[red]?[2J?:smile:" in text
    assert max(map(len, text.splitlines())) == 80


def test_only_visible_clusters_are_shown(environ):
    table = rows(summary(environ | {"STC_SET_DEVICES": "6"}))
    assert list(table) == ["Device", "card 1  STCP920", "cluster 6", "Process", "none"]


def test_broken_clusters_are_dead_with_a_reason_and_the_rest_are_shown(tmp_path, environ):
    for number in range(5):
        (tmp_path / f"card-{number // 4}/cluster-{number}/identity.json").write_text("rubbish")
    text = summary(environ)
    states = [rows(text)[name][0] for name in ("card 0", "card 1  STCP920", "cluster 4")]
    assert states == ["0/4", "3/4", "DEAD"]
    assert "is not valid JSON" in " ".join(text.split())


def test_the_command_shows_the_embedded_card_and_names_its_clock(tmp_path):
    result = stc_smi({"TMPDIR": str(tmp_path)})
    assert rows(result.stdout)["card 0  STCP920"][:3] == ["4/4", "0 B", "16 GiB"]
    assert "Measured in host time" in result.stdout
    assert not list((tmp_path / f"stream-npu-{os.geteuid()}").rglob("slot-*"))


def test_the_command_says_how_to_get_a_card(tmp_path):
    result = stc_smi({"STC_STATE_DIR": str(tmp_path)})
    assert result.returncode == 1
    assert result.stderr.startswith("error: no NPU card")
