"""`stc infer`"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from npu.tools.options import Inputs, Output, OutputsAsJson

TokenFile = Annotated[
    Path | None, typer.Option(help="Send the bearer token on this file's first line.")
]


def infer(
    model: Annotated[str, typer.Argument(help="The name that the daemon serves the model under.")],
    inputs: Inputs = None,
    output: Output = None,
    server: Annotated[str, typer.Option(help="The daemon's gRPC HOST:PORT.")] = "127.0.0.1:8001",
    token_file: TokenFile = None,
    tls_ca: Annotated[
        Path | None, typer.Option(help="Use TLS, and trust the authorities in this PEM file.")
    ] = None,
    as_json: OutputsAsJson = False,
) -> None:
    """Send one request to a running daemon."""
    from npu.runtime.user_files import tensor_files
    from serving.api.kserve.grpc.client import Client
    from serving.security.tokens import read_tokens

    token = read_tokens(token_file)[0] if token_file else None
    with closing(Client(server, token, tls_ca)) as client:
        dtypes = client.input_types(model)
        feeds = tensor_files.read_typed_inputs(inputs or [], dtypes)
        if output is not None:  # Now, or the answer would be lost.
            sources = tensor_files.input_paths(inputs or [], list(dtypes))
            tensor_files.check_writable(output, 1, sources)
        outputs = client.infer(model, feeds)
    if output is not None:
        tensor_files.write_outputs(output, outputs)
    print(tensor_files.to_json(outputs) if as_json else tensor_files.describe(outputs))
