"""Writes each dashboard into the chart."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from helm.dashboards import card, fleet, generation, serving, tasks

FOLDER = Path(__file__).parents[1] / "stream-npu/dashboards"


def files() -> dict[Path, str]:
    pages = {
        "card": card,
        "fleet": fleet,
        "generation": generation,
        "serving": serving,
        "tasks": tasks,
    }
    return {
        FOLDER / f"{name}.json": json.dumps(page.build(), cls=JSONEncoder, indent=2) + "\n"
        for name, page in pages.items()
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
