"""`stc plugin`: its flags, environment and signals."""

import asyncio
import os
from pathlib import Path
from typing import Annotated

import typer

from daemonkit.signals import until_signalled
from deviceplugin.dra.cdi import CDI_DIR
from deviceplugin.kubelet.sockets import DEVICE_PLUGIN_DIR, POD_RESOURCES_DIR, REGISTRY_DIR
from deviceplugin.options import KubeletDir, PodResourcesDir, RegistryDir
from deviceplugin.resources import MAX_CARDS, check_dns_name
from npu.errors import InputError
from npu.hardware.access.visibility import configured_state_dir
from npu.hardware.state.node import NODE_STATE_DIR


def plugin(
    cards: Annotated[
        int | None,
        typer.Option(
            min=0, max=MAX_CARDS, show_default="1", help="How many whole cards this node has."
        ),
    ] = None,
    config_file: Annotated[
        Path | None,
        typer.Option(
            "--config", metavar="FILE", help="A YAML file of cards, modes and health settings."
        ),
    ] = None,
    kubelet_dir: KubeletDir = DEVICE_PLUGIN_DIR,
    pod_resources_dir: PodResourcesDir = POD_RESOURCES_DIR,
    registry_dir: RegistryDir = REGISTRY_DIR,
    cdi_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder where the runtime finds CDI files.")
    ] = CDI_DIR,
    holders_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            show_default="with the cards",
            help="A folder in memory, such as /dev/shm/stream-npu, for the files that pods write.",
        ),
    ] = None,
    node_name: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Label this Node, post Events, and evict the pods of dead cards."
        ),
    ] = None,
    probe: Annotated[
        bool, typer.Option("--probe", help="Only check that the running plugin answers.")
    ] = False,
) -> None:
    """Make this node's cards and offer them to the kubelet."""
    if probe:
        import deviceplugin.dra.probe
        import deviceplugin.kubelet.probe

        has_driver = deviceplugin.dra.probe.probe(registry_dir.absolute())
        deviceplugin.kubelet.probe.probe(kubelet_dir.absolute(), needs_socket=not has_driver)
        return
    if cards is not None and config_file is not None:
        raise InputError("give --cards or --config, not both")
    if node_name is not None:
        try:
            check_dns_name(node_name)
        except ValueError as error:
            raise InputError(f"--node-name: {error}") from error

    from daemonkit.logs import log_as_json
    from deviceplugin.config import CardGroup, Config, load_config
    from deviceplugin.plugin import run

    if config_file is not None:
        config = load_config(config_file)
    else:
        config = Config() if cards is None else Config(cards=(CardGroup(count=cards),))
    log_as_json("info")
    state_dir = configured_state_dir(os.environ) or NODE_STATE_DIR
    running = run(
        config,
        state_dir,
        kubelet_dir.absolute(),
        node_name,
        pod_resources_dir=pod_resources_dir.absolute(),
        registry_dir=registry_dir.absolute(),
        cdi_dir=cdi_dir.absolute(),
        holders_dir=holders_dir and holders_dir.absolute(),
    )
    asyncio.run(until_signalled(running))
