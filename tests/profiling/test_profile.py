"""`npu.profile` and `stc prof`: the sums, the file and the trace."""

import gzip
import json
import re
from collections import defaultdict
from itertools import pairwise

import numpy as np
import onnx
import pytest

import npu
from npu.emulator.timing.simulation import simulate
from npu.emulator.timing.timeline import Event
from npu.emulator.timing.totals import busy_cycles, link_bytes
from npu.hardware.spec import STCP920
from npu.isa.costs import Engine
from npu.profiling.record import Input, read_record
from npu.profiling.recording import recorder
from npu.profiling.recording.modelled import overlapped_cycles
from npu.profiling.views import report
from npu.tools import prof
from tests.support.daemons import only_error, stc
from tests.support.file_servers import https_server
from tests.support.onnx_models import ModelBuilder, normal, small_classifier
from tests.support.random_graphs import RandomGraph

SHAPES = {"x": (4, 3, 8, 8)}
HOSTILE = '</script><!--<img src=x onerror="alert(1)">$data\x1b[2J'


@pytest.fixture(scope="module")
def profile():
    m = ModelBuilder()
    x = m.MatMul(m.input("x", [64, 96]), normal(96, 64), name=HOSTILE)
    return npu.profile(m.build(m.Softmax(m.MatMul(x, normal(64, 64)))))


@pytest.mark.parametrize("by", ["group", "node", "operator"])
def test_the_parts_add_up_to_the_timing_model_and_the_measured_time(by):
    found = npu.profile(small_classifier(), shapes=SHAPES, threads=1)
    (program,) = npu.compile(small_classifier(), "fp16", shapes=SHAPES).programs
    timeline, rows = simulate(program), found.detail(by)
    parts = [row["modelled"] for row in rows]
    assert sum(x["cycles"] for x in parts) == pytest.approx(timeline.cycles, abs=1)
    for engine, busy in busy_cycles(timeline.events, STCP920).items():
        assert sum(x["busy_cycles"][engine] for x in parts) == pytest.approx(busy, abs=1)
    for link, size_bytes in link_bytes(timeline.events).items():
        assert sum(x["link_bytes"][link] for x in parts) == size_bytes
    measured = found.summary()["measured"]
    kernels = sum(row["measured"]["kernel_seconds"] for row in rows)
    assert 0 < kernels == pytest.approx(measured["kernel_seconds"])
    assert kernels < measured["seconds"]


@pytest.mark.parametrize("seed", range(8))
def test_groups_and_nodes_account_for_the_same_run_of_a_random_graph(seed, tmp_path):
    graph = RandomGraph(seed)
    npu.profile(graph.model, graph.feeds, level=seed % 4, runs=1).save(tmp_path / "p.stcp")
    record = read_record(tmp_path / "p.stcp")
    assert sum(x.usage.cycles for x in record.nodes) == pytest.approx(record.usage.cycles)
    measured_ns = sum(span.end_ns - span.start_ns for span in record.host_spans)
    for parts in (record.groups, record.nodes):
        assert sum(each.usage.host_kernel_ns for each in parts) == measured_ns


@pytest.mark.parametrize("batch", [1, "batch"])
def test_convolutions_of_one_shape_each_pay_for_their_own_padding(batch):
    m = ModelBuilder()
    x = m.input("x", [batch, 8, 8, 8])
    for number in range(4):
        x = m.Conv(x, normal(8, 8, 3, 3, seed=number), pads=[1] * 4, name=f"conv{number}")
    found = npu.profile(m.build(x), shapes={"x": (1, 8, 8, 8)}, level=0, runs=1)
    written = {x["node"]: x["modelled"]["link_bytes"]["to_llb"] for x in found.detail("node")}
    assert written["conv1"] == written["conv2"] >= 2 * 8 * 10 * 10  # Its padded input in FP16.


def test_operators_sum_their_nodes_even_in_a_branch_of_a_compiled_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    m = ModelBuilder()
    x = m.MatMul(m.input("x", [8, 16]), normal(16, 16), name="first")
    arm = m.subgraph(lambda g: [g.MatMul(g.Softmax(x, name="inner"), normal(16, 16), name="last")])
    other = m.subgraph(lambda g: [g.Neg(x)])
    y = m.If(m.input("wanted", [], bool), then_branch=arm, else_branch=other, name="if")
    npu.compile(m.build(y)).save("m.stcm")
    found = npu.profile("m.stcm", runs=1)
    nodes = {x["node"]: x for x in found.detail("node")}
    operators = {x["operator"]: x for x in found.detail("operator")}
    assert {name: x["nodes"] for name, x in operators.items()} == {
        "MatMul": ["first", "if/last"],
        "Softmax": ["if/inner"],
    }
    for figure in ("cycles", "macs"):
        parts = sum(nodes[name]["modelled"][figure] for name in ("first", "if/last"))
        assert operators["MatMul"]["modelled"][figure] == pytest.approx(parts, abs=0.2)
    found.save("profile.stcp")
    assert '"MatMul", 2 nodes' in stc("prof", "detail", "--by", "operator").stdout


def test_overlap_is_the_time_in_which_another_engine_works():
    spans = [(0, Engine.MME, 0, 80), (0, Engine.MTE, 40, 120), (None, Engine.DMA_IN, 72, 200)]
    events = [Event(0, *span, None) for span in [*spans, (1, Engine.VME, 0, 40)]]
    assert list(overlapped_cycles(events, STCP920) * 8) == [40, 80, 48, 0]


def test_a_long_loop_is_summed_in_full_and_drawn_in_part(monkeypatch, tmp_path):
    monkeypatch.setattr(recorder, "MAX_LAUNCHES", 5)
    m = ModelBuilder()
    state = ([], np.int64), ([], np.bool_), ([4], np.float32)
    body = m.subgraph(lambda g, _, going, x: [going, g.Sin(x, name="wave")], *state)
    model = m.build(
        m.Loop(m.input("n", [], np.int64), np.array(True), m.input("x", [4]), body=body)
    )
    npu.profile(model, {"n": np.array(40)}, runs=1).save(tmp_path / "p.stcp")
    record = read_record(tmp_path / "p.stcp")
    assert max(each.runs for each in record.programs) == 40
    assert record.is_cut
    assert 0 < record.phases[-1].end < record.usage.cycles / 4


@pytest.mark.parametrize("clock", ["card", "host"])
def test_a_trace_has_named_tracks_whose_slices_do_not_overlap(profile, tmp_path, clock):
    profile.dump(tmp_path / "t.json", clock)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tracks = defaultdict(list)
    for x in events:
        if x["ph"] == "X":
            tracks[x["tid"]].append((round(x["ts"] * 1000), round((x["ts"] + x["dur"]) * 1000)))
    assert tracks.keys() <= {x["tid"] for x in events if x["name"] == "thread_name"}
    assert all(a[1] <= b[0] for each in tracks.values() for a, b in pairwise(sorted(each)))
    assert HOSTILE in {x["name"] for x in events}


def test_a_trace_lists_the_npcs_in_order_as_threads_of_one_process(profile, tmp_path):
    profile.dump(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert len({x["pid"] for x in events}) == 1  # Perfetto would sort several by their load.
    titles = dict(
        sorted((x["tid"], x["args"]["name"]) for x in events if x["name"] == "thread_name")
    )
    assert [x for x in titles.values() if "MME" in x] == [f"NPC {n} MME" for n in range(8)]
    products = [x for x in events if x.get("args", {}).get("instruction", "").startswith("matmul")]
    assert {(titles[x["tid"]][-3:], x["cat"]) for x in products} == {("MME", "MatMul")}


def test_the_commands_name_their_clocks_and_mark_fp32(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_classifier(), "m.onnx")
    np.save("x.npy", normal(2, 3, 8, 8))
    assert stc("prof", "record", "m.onnx", "-i", "x.npy", "--precision", "fp32").returncode == 0
    for command in ("summary", "detail"):
        text = stc("prof", command).stdout
        assert "(modelled, extrapolated for FP32)" in text
        assert "(measured)" in text
    (row,) = json.loads(stc("prof", "detail", "--by", "node", "--top", "1", "--json").stdout)
    assert row["modelled"]["extrapolated"]
    assert "name it .json" in only_error(stc("prof", "dump", "-o", "m.onnx"))


@pytest.mark.parametrize("model", ["m.onnx", "m.stcm"])
def test_a_bf16_input_is_read_from_a_file(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = '<ir_version: 9, opset_import: ["" : 20]> g (bfloat16[n] x) => (bfloat16[n] y)'
    onnx.save(onnx.parser.parse_model(text + "{ y = Add (x, x) }"), "m.onnx")
    npu.compile("m.onnx").save("m.stcm")
    np.save("x.npy", np.float32([1, 2, 3]))
    prof.record(model, ["x.npy"], runs=1)
    assert read_record(tmp_path / "profile.stcp").inputs == [Input("x", [3], False)]


def test_bad_files_and_missing_shapes_are_refused(profile, tmp_path):
    profile.save(path := tmp_path / "p.stcp")
    good = path.read_bytes()
    text = gzip.decompress(good)
    for data, message in [
        (good[:-5], "damaged"),
        (b"", "damaged"),
        (gzip.compress(text.replace(b'"npcs":8', b'"npcs":0')), "damaged"),
        (gzip.compress(text.replace(b'[0,"mte"', b'[null,"mte"')), "damaged"),
        (gzip.compress(text.replace(b'"version":1', b'"version":2')), "format 2"),
    ]:
        path.write_bytes(data)
        with pytest.raises(npu.NpuError, match=message):
            read_record(path)
    with pytest.raises(npu.NpuError, match="give a tensor for it, or its shape"):
        npu.profile(small_classifier())
    assert "\x1b" not in str(profile)


def test_an_overflow_gives_the_profile_of_the_fp32_program():
    m = ModelBuilder()
    large = m.Mul(m.MatMul(m.input("x", [64, 64]), normal(64, 64)), 1e6)
    summary = npu.profile(m.build(m.MatMul(large, normal(64, 64))), runs=1).summary()
    assert (summary["program_count"], summary["modelled"]["extrapolated"]) == (1, True)


def test_a_report_of_too_many_instructions_joins_them(profile, tmp_path, monkeypatch):
    def bar_count():
        profile.report(tmp_path / "r.html")
        data = re.search('application/json">(.*?)</script>', (tmp_path / "r.html").read_text())
        return sum(len(lane["bars"]) // 4 for lane in json.loads(data[1])["lanes"])

    monkeypatch.setattr(report, "MAX_BARS", bar_count() - 1)
    assert 0 < bar_count() <= report.MAX_BARS


def test_a_profile_has_no_part_of_the_signature_in_an_address(tmp_path, monkeypatch):
    with https_server(tmp_path, monkeypatch) as server:
        server.files["/models/m.onnx"] = small_classifier().SerializeToString()
        profile = npu.profile(f"{server.url}/models/m.onnx?signature=a/b", shapes=SHAPES, runs=1)
    assert profile.summary()["model"] == "m.onnx"
