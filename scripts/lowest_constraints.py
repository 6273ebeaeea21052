"""Prints constraints.txt with each dependency at its lower bound in pyproject.toml.

The pins are exact, so pip fails on a bound that cannot be installed beside the others. A resolver
that only prefers low versions would pass it by, and test a later one.
"""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def _lower_bound(requirement: str) -> str:
    if not (found := re.search(r">=\s*([\w.]+)", requirement)):
        raise SystemExit(f"pyproject.toml: {requirement} has no lower bound; give it one with >=")
    return found[1]


def lowest_constraints() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = list(project["dependencies"])
    for extra, more in project["optional-dependencies"].items():
        # The test tools need no bound. The newest tritonclient would rule out the oldest gRPC.
        requirements += [each for each in more if extra == "s3" or ">=" in each]
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {_name(line): line for line in lines if _name(line)}
    pins |= {_name(each): f"{_name(each)}=={_lower_bound(each)}" for each in requirements}
    return list(pins.values())


if __name__ == "__main__":
    print("\n".join(lowest_constraints()))
