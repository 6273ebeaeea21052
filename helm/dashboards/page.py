"""What every dashboard has: a data source, filters, links to the others, and a grid."""

from collections.abc import Mapping, Sequence
from itertools import count

from grafana_foundation_sdk.builders import dashboard as builders
from grafana_foundation_sdk.models import dashboard as models

from helm.dashboards.panels import DATASOURCE, Panel

_TAG = "stream-npu"
_GRID_COLUMNS = 24

Line = Sequence[Panel]


def choice(label: str, title: str, series: str) -> builders.QueryVariable:
    """A variable that is one value of a label, and is named after it."""
    return (
        builders.QueryVariable(label)
        .label(title)
        .datasource(DATASOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.NATURAL_ASC)
    )


def choices(label: str, title: str, series: str) -> builders.QueryVariable:
    """Any number of values. All is a pattern, which stays short and matches a missing label too."""
    everything = models.VariableOption(text="All", value="$__all")
    variable = choice(label, title, series)
    return variable.multi(True).include_all(True).all_value(".*").current(everything)


def page(
    name: str,
    description: str,
    variables: Sequence[builders.QueryVariable],
    sections: Mapping[str, Sequence[Line]],
) -> models.Dashboard:
    """Each section is a heading over lines of panels, which share the width equally."""
    others = (
        builders.DashboardLink("NPU dashboards")
        .type(models.DashboardLinkType.DASHBOARDS)
        .tags([_TAG])
        .include_vars(True)
        .keep_time(True)
    )
    source = builders.DatasourceVariable("datasource").label("Data source").type("prometheus")
    dashboard = (
        builders.Dashboard(f"NPU {name}")
        .uid(f"{_TAG}-{name}")
        .description(description)
        .tags([_TAG])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(others)
        .variables([source, *variables])
    )
    ids = count(1)
    for heading, lines in sections.items():
        dashboard.with_row(builders.Row(heading).id(next(ids)))
        for line in lines:
            for panel in line:
                dashboard.with_panel(panel.id(next(ids)).span(_GRID_COLUMNS // len(line)))
    return dashboard.build()
