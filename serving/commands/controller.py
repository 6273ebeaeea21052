"""`stc controller`: its flags, environment and signals."""

import asyncio
import os
from functools import partial
from typing import Annotated

import typer

from npu.errors import InputError


def controller(
    daemonset: Annotated[str, typer.Option(metavar="NAME", help="The daemons' DaemonSet.")],
    replace_after: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            min=0,
            help="Delete a daemon's pod after this long with no healthy NPC cluster. 0: never.",
        ),
    ] = 60.0,
    token_secret: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Generate a token into this Secret if it is empty."),
    ] = None,
    npumodels: Annotated[
        bool, typer.Option(help="Keep the NPUModels' status, and replace daemons.")
    ] = True,
    uninstalled: Annotated[
        bool, typer.Option("--uninstalled", help="Only mark every NPUModel as no longer served.")
    ] = False,
    host: Annotated[
        str, typer.Option(help="The address that metrics are served on; '*' is all, IPv4 and IPv6.")
    ] = "127.0.0.1",
    metrics_port: Annotated[
        int, typer.Option(min=0, max=65535, help="For Prometheus. 0 picks a free port.")
    ] = 8002,
) -> None:
    """Keep the status of the NPUModels in the Kubernetes namespace POD_NAMESPACE."""
    from daemonkit.address import free_address
    from daemonkit.k8s import connected
    from daemonkit.logs import log_as_json
    from daemonkit.metrics_server import metrics_server
    from daemonkit.signals import until_signalled
    from serving.k8s.controller.controller import Controller
    from serving.k8s.controller.rollout import Rollout
    from serving.k8s.controller.token import keep_token
    from serving.k8s.controller.uninstall import mark_uninstalled
    from serving.telemetry.metrics import process_registry

    if not (namespace := os.environ.get("POD_NAMESPACE")):
        raise InputError("set POD_NAMESPACE to the namespace of the NPUModels")
    log_as_json()

    async def finish() -> None:
        async with connected() as api:
            await mark_uninstalled(api, namespace)

    if uninstalled:
        asyncio.run(finish())
        return
    registry = process_registry()
    address = free_address(host, metrics_port)

    async def run() -> None:
        async with connected() as api:
            rollout = Rollout(api, namespace, daemonset)
            jobs = [rollout.run]
            if npumodels:
                jobs.append(Controller(api, namespace, daemonset, replace_after, registry).run)
            if token_secret:
                jobs.append(partial(keep_token, api, namespace, token_secret))
            probes = {"/readyz": lambda: rollout.has_succeeded}
            with metrics_server(address, registry, probes) as bound:
                print(f"metrics  http://{bound}/metrics", flush=True)
                await asyncio.gather(*(job() for job in jobs))

    asyncio.run(until_signalled(run()))
