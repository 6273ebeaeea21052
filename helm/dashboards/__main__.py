"""Writes each dashboard into the chart."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from helm.dashboards import card, fleet, serving

FOLDER = Path(__file__).parents[1] / "stream-npu/dashboards"


def files() -> dict[Path, str]:
    dashboards = {"card": card.build(), "fleet": fleet.build(), "serving": serving.build()}
    return {
        FOLDER / f"{name}.json": json.dumps(dashboard, cls=JSONEncoder, indent=2) + "\n"
        for name, dashboard in dashboards.items()
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
