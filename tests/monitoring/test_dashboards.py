import re
from itertools import product

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from helm.dashboards.__main__ import FOLDER, files
from helm.dashboards.panels import Origin
from serving.k8s.controller.controller import Controller
from tests.monitoring import schema
from tests.monitoring.queries import dashboards, queries
from tests.support.manuals import DOCS
from tests.support.paths import CHART

each_dashboard = pytest.mark.parametrize("dashboard", dashboards().values(), ids=dashboards())


def panels(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]


def test_the_charts_json_is_current():
    shipped = {path: path.read_text() for path in FOLDER.iterdir()}
    assert shipped.keys() == files().keys()
    assert [path for path, text in files().items() if shipped[path] != text] == [], (
        "run `make dashboards`"
    )


@each_dashboard
def test_it_fits_grafanas_schema(dashboard):
    schema.check(dashboard)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda panel: panel.update(titel="Power"), "titel"),
        (lambda panel: panel.update(type="timeserious"), "timeserious"),
        (lambda panel: panel["gridPos"].pop("w"), "'w'"),
        (lambda panel: panel["gridPos"].update(h="8"), "grid_pos.h"),
        (lambda panel: panel["options"]["legend"].update(placement="under"), "under"),
        (lambda panel: panel["fieldConfig"]["defaults"]["custom"].update(fill=1), "fill"),
        (lambda panel: panel["targets"][0].update(expr=1), "expr"),
    ],
)
def test_the_schema_check_finds_a_spoiled_panel(spoil, complaint):
    dashboard = dashboards()["card"]
    spoil(dashboard["panels"][-1])
    with pytest.raises(schema.SchemaError, match=complaint):
        schema.check(dashboard)


@each_dashboard
def test_every_panel_has_a_unit_and_says_where_its_figure_comes_from(dashboard):
    for panel in panels(dashboard):
        expressions = " ".join(target["expr"] for target in panel["targets"])
        description = panel["description"].lower()
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert panel["description"].endswith(tuple(Origin))
        if "_modelled_" in expressions:
            assert "a modelled card figure" in description
        if "_host_" in expressions:
            assert "measured in host time" in description


@each_dashboard
def test_the_data_source_is_a_variable_and_every_filter_is_used(dashboard):
    source, *filters = dashboard["templating"]["list"]
    targets = [target for panel in panels(dashboard) for target in panel["targets"]]
    users = [*filters, *panels(dashboard), *targets]
    assert {each["datasource"]["uid"] for each in users} == {f"${{{source['name']}}}"}
    used = {name for target in targets for name in re.findall(r"\$([a-z]\w*)", target["expr"])}
    assert used == {each["name"] for each in filters}


@each_dashboard
def test_the_panels_fill_the_grid_and_none_covers_another(dashboard):
    cells = [
        cell
        for at in (panel["gridPos"] for panel in dashboard["panels"])
        for cell in product(range(at["y"], at["y"] + at["h"]), range(at["x"], at["x"] + at["w"]))
    ]
    assert sorted(cells) == list(product(range(len(cells) // 24), range(24)))


def test_queries_and_alerts_name_only_metrics_that_exist():
    """Other tests hold the manual's tables to what the exporter and the daemon give."""
    manual = "".join(path.read_text() for path in DOCS.rglob("*.md"))
    registry = CollectorRegistry()
    Controller(None, "npu", "npu-serving", 0, registry)
    known = set(re.findall(r"^\| `(stc_\w+)", manual, re.MULTILINE))
    known.update(re.findall(r"# TYPE (\w+)", generate_latest(registry).decode()))
    text = " ".join(query.expression for query in queries("node-1", 0))
    names = re.findall(r"stc_\w+", text + (CHART / "alerts.yaml").read_text())
    assert {re.sub("_(bucket|sum|count)$", "", name) for name in names} - known == set()
