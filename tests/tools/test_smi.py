import csv
import json
import os
import pty
import signal
import subprocess
import time
from dataclasses import replace

import pytest

from npu.hardware.access.holder import held_clusters
from npu.hardware.faults.injection import inject
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from npu.hardware.spec import MIB, STCP920
from npu.hardware.state.node import create_cards
from npu.hardware.state.slots import Counters
from npu.tools.smi import summary
from tests.support.cards import EVERY_ENGINE_BUSY, ONE_RUN, make_cards, other_process
from tests.support.daemons import STC, only_error, stc

EVERY_FIELD = (
    "index,name,serial,power.draw,temperature.npu,utilization.npu,memory.total,memory.used"
)


@pytest.fixture
def environ(tmp_path):
    return make_cards(tmp_path, 2)


def cells(text):
    lines = (line for line in text.splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def rows(text):
    """The cells of every table row, by the row's first cell."""
    return {row[0]: row[1:] for row in cells(text)}


def card(text, index):
    """The cells of a card's two lines, after its index."""
    lines = cells(text)
    first = [line[0] for line in lines].index(str(index))
    return lines[first][1:], lines[first + 1]


def smi(environ, *flags):
    return stc("smi", *flags, env=environ, check=True).stdout


def test_one_busy_cluster_is_a_quarter_of_its_card(environ, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    cluster = held_clusters(environ)[5]
    cluster.reserve(30 * MIB, "weights")
    cluster.record(Counters(**ONE_RUN | EVERY_ENGINE_BUSY | {"busy_ns": 20 * 10**9}))
    text = summary(environ)
    assert rows(text)["cluster 5"] == ["1", "WORK", "100%", "20.00 s", "30 MiB / 100 MiB"]
    assert card(text, 1) == (
        ["STCP920", "1000 MHz", "0000:02:00.0", "25%"],
        ["on", "41 C", "62 W / 160 W", "4 of 4 work", "30 MiB / 400 MiB"],
    )
    assert card(text, 0)[1] == ["on", "30 C", "30 W / 160 W", "4 of 4 work", "0 B / 400 MiB"]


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
        text, details = summary(environ), smi(environ, "-q")
    assert "[red]?[2J?:smile:" in text
    assert "[red]?[2J?:smile:" in details
    assert max(map(len, text.splitlines())) == 80


def test_a_pod_sees_only_the_clusters_that_are_mounted_in_it(tmp_path, environ):
    pod = tmp_path / "pod"
    (pod / "card-1").mkdir(parents=True)
    (tmp_path / "card-1/cluster-6").rename(pod / "card-1/cluster-6")
    text = summary({"STC_STATE_DIR": str(pod)})
    assert list(rows(text)) == ["NPU", "Sta", "1", "on", "Cluster", "cluster 6", "Process", "none"]
    assert card(text, 1)[1][3:] == ["1 of 1 work", "0 B / 100 MiB"]


def test_broken_clusters_are_dead_with_a_reason_and_the_rest_are_shown(tmp_path, environ):
    for number in range(5):
        (tmp_path / f"card-{number // 4}/cluster-{number}/identity.json").write_text("rubbish")
    text = summary(environ)
    assert card(text, 0)[1] == ["fault", "N/A", "N/A", "0 of 4 work", "N/A"]
    assert card(text, 1)[1][3] == "3 of 4 work"
    assert rows(text)["cluster 4"][1] == "DEAD"
    assert "is not valid JSON" in " ".join(text.split())
    assert smi(environ, "-q").count("is not valid JSON") == 5


def test_a_lost_card_has_no_readings_in_any_view(tmp_path, environ):
    inject(tmp_path, Kind.LOST, 1, time.time_ns())
    text = summary(environ)
    assert card(text, 1)[1] == ["lost", "N/A", "N/A", "0 of 4 work", "N/A"]
    assert "clusters 4, 5, 6, 7: the card fell off the bus" in text
    query = smi(environ, "-i", "1", "--query-npu=index,power.draw", "--format=csv,noheader")
    assert query == "1,N/A\n"
    lost = json.loads(smi(environ, "--json"))["cards"][1]
    assert lost["modelled_power_watts"] is lost["clusters"][0]["counters"] is None
    assert lost["clusters"][0]["active_faults"] == ["lost"]


def test_the_command_shows_the_embedded_card_and_names_its_clocks(tmp_path):
    text = smi({"TMPDIR": str(tmp_path)})
    assert card(text, 0)[1][3:] == ["4 of 4 work", "0 B / 16 GiB"]
    assert "* Measured in host time.  ~ Modelled" in text
    assert not list((tmp_path / f"stream-npu-{os.geteuid()}").rglob("slot-*"))


def test_the_command_loads_no_heavy_package(environ):
    imports = stc("smi", env=environ | {"PYTHONPROFILEIMPORTTIME": "1"}, check=True).stderr
    loaded = {line.split()[-1] for line in imports.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numpy", "onnx", "llvmlite", "grpc"}


def test_the_command_says_how_to_get_a_card(tmp_path):
    assert "no NPU card" in only_error(stc("smi", env={"STC_STATE_DIR": str(tmp_path)}))


def test_the_details_of_one_card_have_its_counters_faults_and_holders(tmp_path, environ):
    inject(tmp_path, Kind.ECC_CORRECTABLE, ClusterId(1, 2), time.time_ns(), count=3)
    script = """
        (cluster,) = held_clusters(os.environ)
        cluster.reserve(MIB, "weights")
        cluster.record(Counters(**ONE_RUN, mte_bytes=40, vme_operations=5000))
        cluster.record(Counters(cycles=2000, extrapolated_cycles=300, vme_cycles=500))
    """
    with other_process(environ | {"STC_SET_DEVICES": "6"}, script) as process:
        text, document = smi(environ, "-q", "-i", "1"), json.loads(smi(environ, "--json", "-i1"))

    assert text.startswith("NPU 1\n")
    sixth = " ".join(text[text.index("Cluster 6") : text.index("Cluster 7")].split())
    for fact in ("Faults so far: 3 ecc-correctable", "VME operations: 5,000", f"PID {process.pid}"):
        assert fact in sixth
    assert "Card cycles (modelled): 2,000 (300 extrapolated for FP32)" in sixth
    assert "VME busy (modelled): 500 cycles (25%)" in sixth

    (only_card,) = document["cards"]
    cluster = only_card["clusters"][2]
    assert (only_card["card"], cluster["npc_cluster"], cluster["healthy"]) == (1, 6, True)
    assert cluster["fault_totals"]["ecc-correctable"] == 3
    assert [(x["pid"], x["memory_used_bytes"]) for x in cluster["processes"]] == [
        (process.pid, MIB)
    ]
    assert cluster["counters"] == {
        "host_busy_seconds": 1e-6,
        "instructions": 10,
        "mme_macs": 200,
        "vme_operations": 5000,
        "mte_bytes": 40,
        "sysdma_bytes": 30,
        "peer_bytes": 0,
        "modelled_cycles": 2000,
        "modelled_extrapolated_cycles": 300,
        "modelled_busy_cycles": {"mme": 0, "vme": 500, "mte": 0, "dma_in": 0, "dma_out": 0},
    }


def test_the_vendors_csv_query_gives_a_row_for_each_card(environ):
    assert smi(environ, f"--query-npu={EVERY_FIELD}", "--format=csv").splitlines() == [
        "index,name,serial,power.draw [modelled W],temperature.npu [modelled C],"
        "utilization.npu [host %],memory.total [MiB],memory.used [MiB]",
        "0,STCP920,EMU0000000000000,30 W,30 C,0 %,400 MiB,0 MiB",
        "1,STCP920,EMU0000000000001,30 W,30 C,0 %,400 MiB,0 MiB",
    ]


def test_csv_can_be_bare_and_keeps_a_name_in_one_cell(tmp_path):
    create_cards(tmp_path, 1, replace(STCP920, product='a,"b"\n'))
    flags = ("--query-npu=memory.total, name", "--format=csv,noheader,nounits")
    text = smi({"STC_STATE_DIR": str(tmp_path)}, *flags)
    assert list(csv.reader(text.splitlines())) == [["16384", 'a,"b"?']]


def test_the_list_has_a_line_for_each_card(environ):
    assert smi(environ, "-l").splitlines() == [
        "NPU 0: STCP920 (serial EMU0000000000000, bus 0000:01:00.0)",
        "NPU 1: STCP920 (serial EMU0000000000001, bus 0000:02:00.0)",
    ]


def test_a_reset_revives_the_named_card_alone(tmp_path, environ):
    for index in (0, 1):
        inject(tmp_path, Kind.ECC_UNCORRECTABLE, ClusterId(index, 0), time.time_ns())
    assert "`stc smi -r -i 1`" in summary(environ)
    assert smi(environ, "-r", "-i", "1") == "card 1 is reset\n"
    assert [card(summary(environ), index)[1][0] for index in (0, 1)] == ["fault", "on"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-i 1", "no card 1 here; choose from 0"),
        ("-r -i 1", "no card 1 here"),
        ("-r", "-r needs the card"),
        ("-q --json", "choose one of"),
        ("-r -i 0 --live", "--live goes with any but -r"),
        ("--format=csv", "--format needs --query-npu"),
        ("--query-npu=index,colour", '"colour" is unknown; choose from index, name'),
        ("--query-npu=index --format=xml", '--format: "xml" is unknown'),
    ],
)
def test_bad_flags_and_cards_out_of_sight_are_refused(environ, flags, message):
    result = stc("smi", *flags.split(), env=environ | {"STC_SET_DEVICES": "0"})
    assert message in only_error(result)


def test_a_live_view_appends_fresh_rows_to_a_pipe_under_one_header(tmp_path, environ):
    command = [
        STC,
        "smi",
        "--live",
        "-i",
        "0",
        "--query-npu=temperature.npu",
        "--format=csv,nounits",
    ]
    with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = iter(process.stdout)
            assert [next(lines), next(lines)] == ["temperature.npu [modelled C]\n", "30\n"]
            inject(tmp_path, Kind.OVERHEAT, 0, time.time_ns())
            assert next(line for line in lines if line != "30\n") == "90\n"
        finally:
            process.kill()


def test_a_live_view_redraws_a_terminal_and_gives_its_cursor_back(environ):
    erase_line, show_cursor = b"\x1b[2K", b"\x1b[?25h"
    controller, terminal = pty.openpty()
    environ |= {"TERM": "xterm", "COLUMNS": "80", "LINES": "50"}
    with subprocess.Popen([STC, "smi", "--live"], env=environ, stdout=terminal) as process:
        os.close(terminal)
        try:
            screen = b""
            while screen.count(b"Modelled") < 2:
                screen += os.read(controller, 65536)
            assert erase_line in screen
            process.send_signal(signal.SIGINT)
            while show_cursor not in screen:
                screen += os.read(controller, 65536)
            assert process.wait() == 0
        finally:
            process.kill()
            os.close(controller)
