"""`stc serve`"""

import asyncio
import logging
import signal
from typing import Annotated

import typer

from npu.tools.options import Precision, Threads

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL",
            help="An .onnx or .stcm file, served under its stem, or hf://owner/repo, under repo.",
        ),
    ],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    grpc_port: Annotated[
        int, typer.Option(min=0, max=65535, help="For inference. 0 picks a free port.")
    ] = 8001,
    metrics_port: Annotated[
        int, typer.Option(min=0, max=65535, help="For Prometheus. 0 picks a free port.")
    ] = 8002,
    precision: Precision = None,
    threads: Threads = None,
) -> None:
    """Serve models over gRPC with the Open Inference Protocol."""
    from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics

    from serving.daemon import Settings, run_daemon
    from serving.loading import load_models

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    # A `_created` series for every counter and histogram would only fill Prometheus.
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    settings = Settings(host, grpc_port, metrics_port)

    async def serve_until_stopped() -> None:
        stopped = _catch_stop_signal()
        async with run_daemon(models, settings, registry) as endpoints:
            for name, model in models.items():
                print(f"model    {name} ({model.precision}, NPC clusters: {model.cluster_count})")
            print(f"metrics  http://{endpoints.metrics}/metrics")
            print(f"gRPC     {endpoints.grpc}", flush=True)
            await stopped.wait()

    with load_models(sources, precision=precision, threads=threads) as models:
        asyncio.run(serve_until_stopped())


def _catch_stop_signal() -> asyncio.Event:
    """An event that the first SIGTERM or Ctrl-C sets. A second one ends the process at once."""
    stopped = asyncio.Event()
    loop = asyncio.get_running_loop()

    def stop() -> None:
        stopped.set()
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop)
    return stopped
