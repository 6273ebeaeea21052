"""The kinds of panel. None can be made without a unit, a description and the figure's origin."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import common, prometheus, stat, statetimeline, timeseries
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.builders.dashboard import FieldColor, ThresholdsConfig
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATASOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = stat.Panel | statetimeline.Panel | tables.Panel | timeseries.Panel
_Panel = TypeVar("_Panel", stat.Panel, statetimeline.Panel, tables.Panel, timeseries.Panel)


class Origin(StrEnum):
    MEASURED = "Measured in host time, not the real card's."
    MODELLED = "A modelled card figure, not a measurement."
    COUNTED = "Counted from the instructions, per second of host time."
    STATE = "A count or a state: neither host time nor modelled."
    MIXED = "Utilisation is measured in host time, and power is a modelled card figure."


@dataclass(frozen=True)
class Figure:
    """What a panel or a table's column shows."""

    title: str
    unit: str
    origin: Origin
    meaning: str

    @property
    def description(self) -> str:
        return f"{self.meaning} {self.origin}"


def rate(series: str) -> str:
    return f"rate({series}[$__rate_interval])"


def share(part: str, whole: str) -> str:
    """0 while idle, where division gives NaN, but nothing if there are no metrics at all."""
    return f"{part} / ({whole} > 0) or 0 * {whole}"


def quantile(fraction: float, bucket_rates: str, labels: str) -> str:
    """The comparison drops the NaN of an idle model, for which 0 would claim great speed."""
    return f"histogram_quantile({fraction}, sum by ({labels}) ({bucket_rates})) >= 0"


def number(figure: Figure, query: str) -> stat.Panel:
    """The present value."""
    return (
        _described(stat.Panel(), figure, [_target(query).instant()])
        .height(4)
        .graph_mode(options.BigValueGraphMode.NONE)
        .color_mode(options.BigValueColorMode.VALUE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(_colours("text"))
    )


def trouble(figure: Figure, query: str) -> stat.Panel:
    """A count that should be zero."""
    return number(figure, query).thresholds(_colours("green", from_one="red"))


def graph(figure: Figure, queries: Mapping[str, str]) -> timeseries.Panel:
    """Lines over time. Each query is under its legend."""
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(options.LegendDisplayMode.LIST)
        .placement(options.LegendPlacement.BOTTOM)
    )
    tooltip = (
        common.VizTooltipOptions()
        .mode(options.TooltipDisplayMode.MULTI)
        .sort(options.SortOrder.DESCENDING)
    )
    targets = [_target(query).range().legend_format(name) for name, query in queries.items()]
    panel = _described(timeseries.Panel(), figure, targets)
    return panel.height(8).min(0).fill_opacity(10).legend(legend).tooltip(tooltip)


def health(figure: Figure, legend: str, query: str) -> statetimeline.Panel:
    """A band over time for each series, which is 1 while it works and otherwise 0."""
    states = {
        "0": models.ValueMappingResult(text="dead", color="red"),
        "1": models.ValueMappingResult(text="works", color="green"),
    }
    return (
        _described(statetimeline.Panel(), figure, [_target(query).range().legend_format(legend)])
        .height(8)
        .merge_values(True)
        .color_scheme(FieldColor().mode(models.FieldColorModeId.FIXED))
        .mappings([models.ValueMap(options=states)])
    )


def table(
    figure: Figure, labels: Mapping[str, str], columns: Sequence[tuple[Figure, str]]
) -> tables.Panel:
    """A row for each set of `labels`, which map to their headings, and a column for each query."""
    targets = [_target(query).instant().format(PromQueryFormat.TABLE) for _, query in columns]
    # Grafana adds a query's letter to the name of its column only if there are several.
    values = [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]]
    fields = values if len(values) > 1 else ["Value"]
    headings = {**labels, **{f: c.title for f, (c, _) in zip(fields, columns, strict=True)}}
    arrangement = {
        "excludeByName": {"Time": True},
        "indexByName": {field: index for index, field in enumerate(headings)},
        "renameByName": headings,
    }
    panel = (
        _described(tables.Panel(), figure, targets)
        .height(8)
        .filterable(True)
        .with_transformation(models.DataTransformerConfig(id_val="merge", options={}))
        .with_transformation(models.DataTransformerConfig(id_val="organize", options=arrangement))
    )
    for heading in labels.values():  # A pod may be called 1e3.
        panel.override_by_name(heading, [models.DynamicConfigValue("unit", units.String)])
    for column, _ in columns:
        settings = {"unit": column.unit, "description": column.description}
        panel.override_by_name(
            column.title, [models.DynamicConfigValue(*setting) for setting in settings.items()]
        )
    return panel


def _target(query: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATASOURCE).expr(query)


def _described(panel: _Panel, figure: Figure, targets: Sequence[prometheus.Dataquery]) -> _Panel:
    for letter, target in zip(ascii_uppercase, targets, strict=False):
        panel.with_target(target.ref_id(letter))
    panel.title(figure.title).description(figure.description)
    return panel.unit(figure.unit).datasource(DATASOURCE)


def _colours(base: str, from_one: str | None = None) -> ThresholdsConfig:
    steps = [models.Threshold(color=base)]
    if from_one:
        steps.append(models.Threshold(value=1, color=from_one))
    return ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)
