"""`stc fault`."""

import json
import os
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from npu.errors import DeviceError, InputError, NpuError
from npu.hardware.access.visibility import visible_clusters
from npu.hardware.faults import injection
from npu.hardware.faults.health import read_health
from npu.hardware.faults.records import Kind, read_log
from npu.hardware.ids import ClusterId
from npu.hardware.state.node import read_cluster

fault = typer.Typer(help="Inject faults in a card, and clear them.", no_args_is_help=True)

_Card = Annotated[int | None, typer.Option(min=0, help="A card's number.")]
_Cluster = Annotated[int | None, typer.Option(min=0, help="An NPC cluster's id: 4 x card + index.")]


@fault.command()
def inject(
    kind: Kind,
    card: _Card = None,
    cluster: _Cluster = None,
    duration: Annotated[
        float | None, typer.Option(help="Seconds until it ends. By default, until it is cleared.")
    ] = None,
    count: Annotated[int, typer.Option(help="How many correctable errors.")] = 1,
) -> None:
    """Inject a fault in a card or an NPC cluster."""
    target = _target(card, cluster)
    if target is None:
        raise InputError("say where the fault is, with --card or --cluster")
    state_dir, _ = visible_clusters(os.environ)
    injection.inject(state_dir, kind, target, time.time_ns(), duration, count)
    _print_faults()


@fault.command()
def clear(card: _Card = None, cluster: _Cluster = None) -> None:
    """End the faults of a card, a cluster or the node. ECC errors need `stc smi -r` instead."""
    state_dir, cluster_ids = visible_clusters(os.environ)
    target = _target(card, cluster)
    failures = []
    for each in sorted({found.card for found in cluster_ids}) if target is None else [target]:
        try:
            injection.clear(state_dir, each, time.time_ns())
        except NpuError as error:  # The other cards are still cleared.
            failures.append(error)
    if failures:
        raise failures[0]
    _print_faults()


@fault.command("list")
def list_faults(
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """Show each cluster that has a fault, is recovering from one, or has counted ECC errors."""
    if as_json:
        print(json.dumps(_reports(), indent=2))
    else:
        _print_faults()


def _target(card: int | None, cluster: int | None) -> int | ClusterId | None:
    if card is not None and cluster is not None:
        raise InputError("give --card or --cluster, not both")
    return card if cluster is None else ClusterId.from_number(cluster)


def _reports() -> list[dict[str, Any]]:
    state_dir, cluster_ids = visible_clusters(os.environ)
    return [
        {"card": cluster_id.card, "cluster": int(cluster_id), **report}
        for cluster_id in cluster_ids
        if any((report := _report(state_dir, cluster_id, time.time_ns())).values())
    ]


def _report(state_dir: Path, cluster_id: ClusterId, now_ns: int) -> dict[str, Any]:
    try:
        cluster = read_cluster(state_dir, cluster_id)
        log = read_log(cluster)
    except DeviceError as error:
        return {"problem": str(error), "faults": [], "correctable_errors": 0}
    faults = [
        {
            "kind": each.kind,
            "active": each.is_active(now_ns),
            "recovers_in_s": each.over_ns and round((each.over_ns - now_ns) / 1e9, 1),
        }
        for each in log.faults
        if not each.is_over(now_ns)
    ]
    problem = read_health(cluster, now_ns).problem
    return {"problem": problem, "faults": faults, "correctable_errors": log.correctable_errors}


def _print_faults() -> None:
    reports = _reports()
    for report in reports:
        notes = [_describe(each) for each in report["faults"]]
        if report["correctable_errors"]:
            notes.append(f"{report['correctable_errors']} correctable ECC errors")
        state = f"DEAD: {report['problem']}" if report["problem"] else "WORK"
        details = f" [{', '.join(notes)}]" if notes else ""
        print(f"{ClusterId.from_number(report['cluster'])}: {state}{details}")
    if not reports:
        print("no faults")


def _describe(entry: dict[str, Any]) -> str:
    text = f"{entry['kind']}" if entry["active"] else f"{entry['kind']} ended"
    wait_s = entry["recovers_in_s"]
    return text if wait_s is None else f"{text}, over in {wait_s:g} s"
