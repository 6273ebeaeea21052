"""The flags that several of the package's commands take."""

from pathlib import Path
from typing import Annotated

import typer

from deviceplugin.resources import check_prefix
from npu.errors import InputError

KubeletDir = Annotated[
    Path, typer.Option(metavar="DIR", help="The kubelet's device-plugin folder, with kubelet.sock.")
]
PodResourcesDir = Annotated[
    Path, typer.Option(metavar="DIR", help="The folder of the kubelet's pod-resources socket.")
]
RegistryDir = Annotated[
    Path, typer.Option(metavar="DIR", help="The folder where the kubelet finds a DRA driver.")
]
ResourcePrefix = Annotated[
    str, typer.Option(metavar="DOMAIN", help="The device plugin's resourcePrefix.")
]


def checked_prefix(resource_prefix: str) -> str:
    try:
        return check_prefix(resource_prefix)
    except ValueError as error:
        raise InputError(f"--resource-prefix: {error}") from error
