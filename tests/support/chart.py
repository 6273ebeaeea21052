"""The chart as helm renders it, with no cluster."""

import json

import yaml

from tests.support.commands import installed, run
from tests.support.paths import CHART


def render(values):
    """The manifests, by kind and name."""
    text = run(installed("helm"), "template", "npu", CHART, "--values=-", stdin=json.dumps(values))
    manifests = filter(None, yaml.safe_load_all(text))
    return {(each["kind"], each["metadata"]["name"]): each for each in manifests}
