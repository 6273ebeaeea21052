"""The dashboards' queries, as Grafana would send them to Prometheus."""

import json
import math
import re
import urllib.parse
import urllib.request
from dataclasses import dataclass

from tests.support.paths import CHART

_STEP_S = 2


@dataclass(frozen=True)
class Query:
    """`where` is "dashboard / section / panel / letter", or "dashboard / $variable"."""

    where: str
    expression: str
    instant: bool


def dashboards():
    return {path.stem: json.loads(path.read_text()) for path in sorted(CHART.glob("dashboards/*"))}


def queries(node, card, rate_interval="1m", **filters):
    """Every query of every panel and variable.

    `node` and `card` choose the card dashboard's card. The other dashboards' filters are at All,
    but for those in `filters`. A variable's `label_values` becomes PromQL with a series for each.
    """
    for name, dashboard in dashboards().items():
        variables = [each for each in dashboard["templating"]["list"] if each["type"] == "query"]
        chosen = {"node": node, "card": card}
        values = {"__rate_interval": rate_interval}
        for variable in variables:
            key = variable["name"]
            values[key] = filters.get(key, variable.get("allValue")) or chosen[key]
        for where, expression, instant in _unfilled(variables, dashboard["panels"]):
            yield Query(f"{name} / {where}", _fill(expression, values), instant)


def _unfilled(variables, panels):
    for variable in variables:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        yield f"${variable['name']}", f"group by ({label}) ({series})", True
    for panel in panels:
        if panel["type"] == "row":
            section = panel["title"]
        for target in panel.get("targets", ()):
            where = f"{section} / {panel['title']} / {target['refId']}"
            yield where, target["expr"], target["instant"]


def _fill(expression, values):
    return re.sub(r"\$(\w+)", lambda match: str(values[match[1]]), expression)


@dataclass(frozen=True)
class Prometheus:
    url: str

    def get(self, path, **parameters):
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with without_proxy.open(url, timeout=60) as response:
            return json.load(response)["data"]

    def values(self, query, start_s, end_s):
        """All that its panel would show for this range of Unix time."""
        if query.instant:
            found = self.get("query", query=query.expression, time=end_s)["result"]
            return [float(series["value"][1]) for series in found]
        start_s = end_s - (end_s - start_s) // _STEP_S * _STEP_S  # The last step is at the end.
        span = {"start": start_s, "end": end_s, "step": _STEP_S}
        found = self.get("query_range", query=query.expression, **span)["result"]
        return [float(value) for series in found for _, value in series["values"]]

    def without_data(self, queries, start_s, end_s):
        """Where the queries are that give nothing, or anything but finite numbers."""
        answers = {query.where: self.values(query, start_s, end_s) for query in queries}
        return [
            where
            for where, values in answers.items()
            if not values or not all(map(math.isfinite, values))
        ]

    def firing(self, alert):
        """The labels of each firing alert of this name."""
        return [
            each["labels"]
            for each in self.get("alerts")["alerts"]
            if each["state"] == "firing" and each["labels"]["alertname"] == alert
        ]
