"""`stc demo`"""

import asyncio
import os
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from npu.errors import InputError
from serving.commands.infer import TokenFile


def demo(
    server: Annotated[
        str | None,
        typer.Option(help="Use the daemon at this gRPC HOST:PORT, which serves builtin://digits."),
    ] = None,
    token_file: TokenFile = None,
) -> None:
    """Start a card and the daemon, and classify handwritten digits over gRPC."""
    if server is not None:
        from serving.security.tokens import read_tokens

        print(classify_held_out(server, read_tokens(token_file)[0] if token_file else None))
    elif token_file is not None:
        raise InputError("--token-file needs --server")
    else:
        _on_own_daemon()


def _on_own_daemon() -> None:
    from prometheus_client import CollectorRegistry

    from npu.hardware.access.holder import held_clusters
    from npu.hardware.access.visibility import STATE_DIR_VARIABLE
    from npu.hardware.state.node import create_cards
    from npu.tools.smi import summary
    from serving.app import run_daemon
    from serving.digits import MODEL_PATH
    from serving.models.model_control import ControlSettings
    from serving.repository.arguments import spec_of_argument
    from serving.settings import Settings

    async def serve_and_classify(cache_dir: Path) -> None:
        settings = Settings(ControlSettings([spec_of_argument(str(MODEL_PATH))]), cache_dir)
        async with run_daemon(settings, held_clusters(os.environ), CollectorRegistry()) as daemon:
            print(f"Serving {MODEL_PATH.name} over gRPC at {daemon.grpc}\n", flush=True)
            score = await asyncio.to_thread(classify_held_out, str(daemon.grpc))
            print(score, summary(os.environ), sep="\n\n")

    with tempfile.TemporaryDirectory(prefix="stc-demo-") as folder:
        if STATE_DIR_VARIABLE not in os.environ:
            create_cards(Path(folder), 1)
            os.environ[STATE_DIR_VARIABLE] = folder
        asyncio.run(serve_and_classify(Path(folder, "compiled")))


def classify_held_out(server: str, token: str | None = None) -> str:
    """Send the held-out digits to a daemon one by one, and describe its accuracy and latency."""
    import numpy as np

    from serving.api.kserve.grpc.client import Client
    from serving.digits import HELD_OUT_PATH, MODEL_PATH

    correct, latencies_ms = 0, []
    with np.load(HELD_OUT_PATH) as held_out, closing(Client(server, token)) as client:
        for image, label in zip(held_out["images"], held_out["labels"], strict=True):
            started_s = time.perf_counter()
            outputs = client.infer(MODEL_PATH.stem, {"image": image[np.newaxis]})
            latencies_ms.append(1000 * (time.perf_counter() - started_s))
            correct += int(outputs["logits"].argmax() == label)
    total, median_ms = len(latencies_ms), statistics.median(latencies_ms)
    p99_ms = statistics.quantiles(latencies_ms, n=100)[-1]
    return (
        f"Accuracy  {correct / total:.1%} ({correct} of {total} held-out digits)\n"
        f"Latency   {median_ms:.2f} ms median, {p99_ms:.2f} ms p99 (host time, round trip)"
    )
