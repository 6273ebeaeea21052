"""`stc unlabel`: taking the plugin's labels off the nodes, which the plugin itself never does."""

from http import HTTPStatus
from typing import Annotated

import typer

from deviceplugin.resources import DEFAULT_PREFIX, check_prefix, label_names
from npu.errors import InputError, NpuError


def unlabel(
    resource_prefix: Annotated[
        str, typer.Option(metavar="PREFIX", help="The plugin's resourcePrefix.")
    ] = DEFAULT_PREFIX,
) -> None:
    """Remove the device plugin's labels from every node of the Kubernetes cluster."""
    try:
        ours = label_names(check_prefix(resource_prefix))
    except ValueError as error:
        raise InputError(f"--resource-prefix: {error}") from error

    from deviceplugin.node.api_server import ApiError, ApiServer

    api = ApiServer()
    labelled = [node for node, labels in api.nodes() if labels.keys() & ours]
    failures = []
    for node in labelled:
        try:
            api.label_node(node, dict.fromkeys(ours))
            print(f"unlabelled {node}")
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:  # The node has left since it was listed.
                failures.append(str(error))
    if failures:
        raise NpuError("; ".join(failures))
