"""`stc demo`"""

import asyncio
import os
import tempfile
from pathlib import Path


def demo() -> None:
    """Start a card and the daemon, and classify handwritten digits over gRPC."""
    from prometheus_client import CollectorRegistry

    from npu.hardware.access.holder import held_clusters
    from npu.hardware.access.visibility import STATE_DIR_VARIABLE
    from npu.hardware.state.node import create_cards
    from npu.tools.smi import summary
    from serving.app import run_daemon
    from serving.digits import MODEL_PATH
    from serving.digits.trial import classify_held_out
    from serving.models.model_control import ControlSettings
    from serving.repository.arguments import spec_of_argument
    from serving.settings import Settings

    async def serve_and_classify(cache_dir: Path) -> None:
        settings = Settings(ControlSettings([spec_of_argument(str(MODEL_PATH))]), cache_dir)
        async with run_daemon(settings, held_clusters(os.environ), CollectorRegistry()) as daemon:
            print(f"Serving {MODEL_PATH.name} over gRPC at {daemon.grpc}\n", flush=True)
            trial = await asyncio.to_thread(classify_held_out, str(daemon.grpc))
            print(trial, summary(os.environ), sep="\n\n")

    with tempfile.TemporaryDirectory(prefix="stc-demo-") as folder:
        if STATE_DIR_VARIABLE not in os.environ:
            create_cards(Path(folder), 1)
            os.environ[STATE_DIR_VARIABLE] = folder
        asyncio.run(serve_and_classify(Path(folder, "compiled")))
