"""The README and docs/ as a whole: their links, their commands, and the list of what is public."""

import re
import shlex
import sys
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points

import numpy as np
import onnx
import pytest
import typer

import npu
from npu.tools import main
from tests.manual.shell import commands_in
from tests.support import overflowing, published
from tests.support.daemons import serve, stc
from tests.support.manuals import DOCS, PAGES, code_blocks, run_manual
from tests.support.narrow_models import n_bits, product_model
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle
from tests.support.quantisers import quantise_statically

ROOT = DOCS.parent
README = ROOT / "README.md"
PUBLIC = (DOCS / "reference/public.md").read_text()


def prose(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """Those that stay inside the repository."""
    found = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [link for link in found if "://" not in link]


def target(page, link):
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def stc_commands(page):
    """The arguments of each line that starts with `stc`."""
    lines = (line for block in commands_in(page) for line in block if line.startswith("stc "))
    return [shlex.split(line, comments=True)[1:] for line in lines]


def test_every_link_and_anchor_resolves():
    def resolves(page, link):
        file, anchor = target(page, link), link.partition("#")[2]
        return file.exists() and (not anchor or anchor in anchors(file))

    found = [(page, link) for page in PAGES for link in links(page)]
    assert len(found) > len(PAGES)
    broken = [f"{page.relative_to(ROOT)}: {x}" for page, x in found if not resolves(page, x)]
    assert not broken, "\n".join(broken)


def test_every_path_that_the_manual_gives_exists():
    folders = "npu|serving|deviceplugin|daemonkit|deploy|helm|tests|benchmarks|scripts|docs"
    paths = {x for page in PAGES for x in re.findall(rf"`((?:{folders})/[\w./-]*)`", prose(page))}
    scripts = "".join(text for page in PAGES for _, text in code_blocks(page, "sh"))
    paths.update(re.findall(rf" ((?:{folders})/[\w./-]*)", scripts))
    assert {"npu/compiler/from_onnx.py", "deploy/examples/failure-drill.yaml"} <= paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_links_lead_from_the_readme_to_every_page():
    unreached, reached = set(DOCS.rglob("*.md")), [README]
    for page in reached:
        linked = {target(page, link) for link in links(page)}
        reached += linked & unreached
        unreached -= linked
    assert unreached == set()


def test_every_command_in_the_manual_has_the_options_that_it_is_given():
    root, unknown = typer.main.get_command(main.application([])), []
    for page in PAGES:
        for words in stc_commands(page):
            command = root
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            known = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
            given = re.findall(
                r"(?<!\S)--?[a-zA-Z][a-z0-9-]*", re.split("[|&]", " ".join(words))[0]
            )
            unknown += [(page.name, x) for x in given if x not in known and x[:2] not in known]
    assert unknown == []


def test_the_public_names_are_exactly_those_listed():
    rows = re.findall(r"^\| `(npu[\w.]*)` \| (.*?) \|", PUBLIC, re.MULTILINE)
    listed = {module: sorted(re.findall(r"`(\w+)`", names)) for module, names in rows}
    inner = [f"npu.{x}" for x in npu.__all__ if isinstance(getattr(npu, x), type(npu))]
    assert listed == {name: sorted(import_module(name).__all__) for name in ("npu", *inner)}
    assert [name for name in dir(npu) if not name.startswith("_")] == listed["npu"]


def test_the_public_commands_and_variables_are_exactly_those_listed():
    commands = entry_points(group=main.COMMAND_GROUP).names
    assert set(re.findall(r"`stc (\w+)", PUBLIC)) == commands
    packages = (ROOT / name for name in ("npu", "serving", "deviceplugin", "daemonkit"))
    source = "".join(path.read_text() for each in packages for path in each.rglob("*.py"))
    assert set(re.findall(r"`(STC_\w+)`", PUBLIC)) == set(re.findall(r'"(STC_\w+)"', source))


@pytest.fixture
def images(tmp_path, monkeypatch):
    """A folder with small stand-ins for the files that the pages name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").symlink_to(DOCS)
    names = {"resnet": "pixel_values", "resnet-50": "pixel_values", "model": "x"}
    for file, name in names.items():
        m = ModelBuilder()
        corner = m.Slice(m.input(name, ["batch", 3, 224, 224]), [0, 0], [4, 4], [2, 3])
        onnx.save(m.build(m.MatMul(m.Flatten(corner), normal(48, 10))), f"{file}.onnx")
    m = ModelBuilder()
    lengths = ("past_sequence_length", "sequence_length", "past_sequence_length + 1")
    past, new, mask = (m.input(f"x{n}", ["batch_size", x]) for n, x in enumerate(lengths))
    onnx.save(m.build(m.Mul(m.Concat(past, new, axis=1), mask)), "decoder.onnx")
    images = normal(1, 3, 224, 224)
    np.save("cat.npy", images)
    for name in ("samples", "held-out"):
        np.savez(f"{name}.npz", pixel_values=images)
    quantise_statically("resnet-50.onnx", "resnet-50-qdq.onnx", [{"pixel_values": images}])
    return images


def run_commands(page, monkeypatch):
    """In this process, which is quicker. A daemon would not end."""
    commands = [words for words in stc_commands(page) if words[0] != "serve"]
    assert commands
    for words in commands:
        monkeypatch.setattr(sys, "argv", ["stc", *words])
        with pytest.raises(SystemExit) as ending:
            main.main()
        assert ending.value.code == 0, words


@pytest.mark.parametrize(
    "page",
    [
        "models/running",
        "models/int8",
        "models/profiling",
        "models/estimates",
        "internals/scheduling",
    ],
)
def test_a_pages_commands_and_python_run(page, images, monkeypatch):
    run_commands(f"{page}.md", monkeypatch)
    if code_blocks(f"{page}.md"):
        run_manual(f"{page}.md", npu=npu, images=images)


def test_narrow_weights_are_listed_as_their_page_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(
        product_model(partial(n_bits, dtype=np.float16), 96, 70, dtype=np.float16), "model_q4.onnx"
    )
    run_commands(page := "models/narrow-weights.md", monkeypatch)
    (encoding,) = re.findall(r"`(as UINT4.*?)`", (DOCS / page).read_text())
    assert encoding in capsys.readouterr().out


def test_the_commands_that_mend_an_overflow_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = overflowing.residual_network()
    first = model.graph.node[0].output[0]
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["add_1733" if name == first else name for name in names]
    onnx.save(model, "t5.onnx")
    np.savez("samples.npz", **overflowing.LARGE)
    run_commands("models/precision.md", monkeypatch)
    assert npu.InferenceSession("t5.stcm", strict_fp16=True).run(None, overflowing.LARGE)
    assert "add_1733" in np.load("dump.npz")


@pytest.mark.model
def test_the_first_models_commands_and_python_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_manual(page := "getting-started/first-model.md")
    assert_close([names["hidden_state"]], oracle(published.minilm_path(), names["feeds"]))
    assert f"# {names['hidden_state'][0, 0, :3].round(3)}" in (DOCS / page).read_text()
    compiled, ran, status, estimate = (stc(*x, check=True).stdout for x in stc_commands(page))
    assert "minilm.stcm" in compiled
    assert "last_hidden_state: float32 [1,4,384]" in ran
    assert "STCP920" in status
    assert "latency" in estimate.lower()


@pytest.mark.model
def test_the_readme_chats_and_embeds():
    commands = {words[0]: words[1:] for words in stc_commands(README)}
    [(_, transcript)] = code_blocks(README, "console")
    shown = transcript.splitlines()[1]
    assert stc("chat", *commands["chat"], check=True).stdout == f"{shown}\n"

    [(_, code)], names = code_blocks(README), {}
    with serve(*commands["serve"]) as daemon:
        exec(code.replace("127.0.0.1:8000", daemon.http_address), names)
        names["client"].close()
    assert names["reply"].choices[0].message.content == shown
    (hidden_state,) = oracle(published.minilm_path(), published.minilm_inputs(["hello world"], 4))
    mean = hidden_state[0].mean(0)
    assert_close([np.float32(names["vector"])], [mean / np.linalg.norm(mean)])
