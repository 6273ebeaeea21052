"""The profiler's report in Chromium, at the widths of a phone, a small window and a desktop."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

import npu
from npu.profiling.profile import Profile
from npu.profiling.record import read_record
from npu.profiling.recording import recorder
from tests.profiling.test_profile import HOSTILE
from tests.support.browser import chromium
from tests.support.onnx_models import ModelBuilder, normal

HEIGHT = 640
TRIPS = 12
LAYER = "/encoder/layers.{}/self_attention/output/dense/MatMul"
SCROLLER = "byId('costs').parentElement"


def all_of(selector):
    return f"[...document.querySelectorAll({json.dumps(selector)})]"


def row(name):
    return f"{all_of('#costs tbody tr')}.find((x) => x.cells[0].textContent === {json.dumps(name)})"


def text(page, element_id):
    return page.evaluate(f"byId('{element_id}').innerText")


def is_on_top(page, element):
    """Whether its middle is in the window, with nothing over it."""
    return page.evaluate(
        f"const e = {element}, b = e.getBoundingClientRect();"
        "e.contains(document.elementFromPoint(b.x + b.width / 2, b.y + b.height / 2))"
    )


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Many equal layers, each in a group of its own; and a loop whose timeline is cut."""
    folder, m = tmp_path_factory.mktemp("reports"), ModelBuilder()
    x = m.MatMul(m.input("x", [16, 32]), normal(32, 32), name=HOSTILE)
    for number in range(24):
        x = m.MatMul(x, normal(32, 32, seed=number, scale=0.2), name=LAYER.format(number))
    npu.profile(m.build(m.Softmax(x)), level=0, runs=1).save(folder / "layers.stcp")
    record = read_record(folder / "layers.stcp")
    # Whatever the schedule: two groups coincide on the roofline, and one is not on it.
    record.groups[1].usage = record.groups[2].usage
    record.groups[-1].usage = replace(record.groups[-1].usage, macs=0)
    Profile(record).report(folder / "layers.html")

    m = ModelBuilder()
    state = ([], np.int64), ([], np.bool_), ([4], np.float32)
    body = m.subgraph(lambda g, _, going, x: [going, g.Sin(x, name="wave")], *state)
    x = m.Loop(m.input("n", [], np.int64), True, m.input("x", [4]), body=body, name="loop")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "MAX_LAUNCHES", 4)
        found = npu.profile(m.build(m.Exp(x, name="after")), {"n": np.array(TRIPS)}, runs=1)
    found.report(folder / "loop.html")
    return folder


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    # Without that cache, Back loads a page again, as it does whenever the page has been evicted.
    with chromium(tmp_path_factory.mktemp("chromium"), "--disable-back-forward-cache") as page:
        yield page


@pytest.fixture(params=[390, 950, 1440])
def page(request, browser, reports):
    browser.errors.clear()
    browser.resize(request.param, HEIGHT)
    browser.open((reports / "layers.html").as_uri())
    yield browser
    assert browser.errors == []


def test_every_view_fits_the_window_and_names_stay_text(page):
    assert "default-src 'none'" in page.evaluate("document.head.innerHTML")
    assert page.evaluate(f"{all_of('#graph .group')}.length === profile.groups.length")
    assert page.evaluate(f"Boolean({row(HOSTILE)}) && !document.images.length")
    assert page.evaluate("const e = document.documentElement; e.scrollWidth <= e.clientWidth")

    boxes = f"{all_of('#roofline text')}.map((x) => x.getBoundingClientRect().toJSON())"
    labels, plot = map(page.evaluate, (boxes, "byId('roofline').getBoundingClientRect().toJSON()"))
    assert min(each["height"] for each in labels) >= 11
    assert all(plot["left"] - 1 <= x["left"] and x["right"] <= plot["right"] for x in labels)

    cells = f"{row(LAYER.format(3))}.cells"
    for figure in (f"{cells}[1]", f"[...{cells}].at(-1)"):
        page.evaluate(f"{figure}.scrollIntoView({{block: 'center', inline: 'nearest'}})")
        assert is_on_top(page, figure)
        assert is_on_top(page, f"{cells}[0]")
    assert page.evaluate(f"{cells}[0].scrollWidth <= {cells}[0].clientWidth")


def test_every_group_with_mme_work_can_be_clicked_on_the_roofline_and_the_rest_are_counted(page):
    groups, seen = page.evaluate("profile.groups"), []
    for number, label in enumerate(page.evaluate(f"{all_of('.dot')}.map((x) => x.ariaLabel)")):
        for _ in label.split(", "):
            page.click(f"{all_of('.dot')}[{number}]")
            seen.append(text(page, "selection"))
    assert sorted(seen) == sorted(each["name"] for each in groups if each["macs"])
    assert f"Not shown: {len(groups) - len(seen)} group" in text(page, "left-out")


def test_after_a_click_on_a_row_the_keys_and_the_reset_button_are_at_hand(page):
    whole = text(page, "view")
    page.click(f"{row(LAYER.format(9))}.cells[1]")
    assert text(page, "selection") == LAYER.format(9)
    assert is_on_top(page, "byId('reset')")
    views = [whole, text(page, "view")]
    for key in ("+", "ArrowRight"):
        page.press(key)
        views.append(text(page, "view"))
    assert len(set(views)) == len(views)
    page.press("Escape")
    assert page.evaluate("document.activeElement.textContent") == LAYER.format(9)
    page.press("0")
    assert (text(page, "view"), text(page, "selection")) == (whole, "")


def test_dots_boxes_and_rows_are_reached_with_tab(page):
    for before, selector in [
        ("byId('timeline')", ".dot"),
        (f"{all_of('.dot')}.at(-1)", ".group"),
        (f"{all_of('#costs th button')}.at(-1)", "#costs td > *"),
    ]:
        page.evaluate(f"{before}.focus()")
        page.press("Tab")
        assert page.evaluate(f"document.activeElement === {all_of(selector)}[0]")
        label = page.evaluate("document.activeElement.ariaLabel")
        page.press("Enter")
        assert text(page, "selection") == " ".join(label.split(", ")[0].split())


def test_sorting_starts_at_the_top_and_back_restores_the_filter(page):
    assert page.evaluate(f"{SCROLLER}.scrollTop = 1000; {SCROLLER}.scrollTop") > 0
    page.click(f"{all_of('#costs th button')}[0]")
    assert page.evaluate(f"{SCROLLER}.scrollTop") == 0

    page.click("byId('filter')")
    page.press(*"s.20")
    page.open("about:blank")
    page.back()
    page.settle()
    assert page.evaluate("byId('filter').value") == "s.20"
    assert page.evaluate(f"{all_of('#costs td > *')}.map((x) => x.ariaLabel)") == [LAYER.format(20)]


def test_an_operator_stands_out_with_all_its_nodes(page):
    page.evaluate("byId('by').focus()")
    page.press(*"By o")
    page.click(f"{row('MatMul')}.cells[0].firstChild")
    assert (text(page, "selection"), page.evaluate("timeline.nodes.size")) == ("MatMul", 25)


def test_the_tooltip_follows_the_wheel_and_the_keys(page):
    x, y = page.evaluate(
        "const b = timeline.canvas.getBoundingClientRect();"
        "[b.x + GUTTER + timeline.plotWidth / 2, b.y + timeline.rows[0].top + 5]"
    )
    whole = page.evaluate("timeline.span")
    page.point(x, y)
    page.call("Input.dispatchMouseEvent", type="mouseWheel", x=x, y=y, deltaX=0, deltaY=-300)
    page.settle()
    assert page.evaluate("timeline.span") < whole / 2
    before = text(page, "tip")
    page.press(*["ArrowRight"] * 3)
    after = text(page, "tip")
    page.point(x, y + 1)
    assert before != after == text(page, "tip")


def test_a_cut_timeline_says_what_it_lacks_and_a_loop_how_often_it_ran(page, reports):
    page.open((reports / "loop.html").as_uri())
    page.click(f"{row('after')}.cells[1]")
    assert text(page, "selection") == "after: The timeline ends before it runs."
    assert is_on_top(page, "byId('selection')")
    assert is_on_top(page, "byId('cut')")
    headings = page.evaluate(f"{all_of('#costs th')}.map((x) => x.textContent)")
    runs = (f"{row(x)}.cells[{headings.index('Runs')}].textContent" for x in ("loop/wave", "after"))
    assert list(map(page.evaluate, runs)) == [str(TRIPS), "1"]
    assert f"\N{MULTIPLICATION SIGN} {TRIPS}" in page.evaluate("byId('graph').textContent")


# Zooms to a bar of each engine, and notes the colour of its label and of the bar under that.
LABELS = """
const found = [], pen = timeline.pen;
const luminance = (rgb) => [0.2126, 0.7152, 0.0722].reduce(
  (sum, weight, n) => sum + weight * ((rgb[n] / 255 + 0.055) / 1.055) ** 2.4, 0);
for (const engine of Object.keys(profile.engines)) for (const isDimmed of [false, true]) {
  const lane = timeline.rows.find((x) => x.engine === engine && x.items.length);
  const bar = lane.items.reduce((a, b) => (b.end - b.start > a.end - a.start ? b : a));
  pen.fillText = (_, x, y) => {
    if (x < GUTTER || y < lane.top || y > lane.top + lane.height) return;
    const ink = pen.fillStyle.match(/\\w\\w/g).map((each) => parseInt(each, 16));
    const pair = [ink, pen.getImageData(x + 8, y, 1, 1).data].map((x) => luminance(x) + 0.05);
    found.push([engine, isDimmed, Math.max(...pair) / Math.min(...pair)]);
  };
  timeline.nodes = isDimmed ? new Set() : undefined;
  timeline.show(bar.start, bar.end - bar.start);
}
found
"""


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_labels_have_enough_contrast_on_full_and_dimmed_bars(browser, reports, scheme):
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.call("Emulation.setEmulatedMedia", features=features)
    browser.resize(1440, HEIGHT)
    browser.open((reports / "layers.html").as_uri())
    found = browser.evaluate(LABELS)
    assert len({(engine, is_dimmed) for engine, is_dimmed, _ in found}) == 10
    assert [each for each in found if each[2] < 4.5] == []  # WCAG's least ratio for small text.
