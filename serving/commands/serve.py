"""`stc serve`"""

import ipaddress
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from npu.errors import InputError, check_threads
from npu.folders import writable_cache_dir
from npu.hardware.spec import MIB
from npu.tools.options import KeepFp32, Level, Precision, StrictFp16, Threads, Weights


def _option(panel: str, text: str, **limits: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **limits)


def _port(purpose: str) -> Any:
    return _option("Listening", f"For {purpose}. 0 picks a free port.", min=0, max=65535)


def _seconds(purpose: str) -> Any:
    return _option("Connections", f"Seconds {purpose}. 0 turns it off.", min=0)


def serve(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="An .onnx or .stcm file, served under its stem; a language model's folder; or "
            "hf://, https:// or s3://.",
        ),
    ] = None,
    model_repository: Annotated[
        Path | None, _option("Models", "A folder of models in Triton's layout.")
    ] = None,
    model_control: Annotated[
        Literal["none", "poll", "explicit", "on-demand"],
        _option("Models", "When the repository's models are loaded and unloaded."),
    ] = "none",
    load_model: Annotated[
        list[str] | None, _option("Models", "Load this at the start, if explicit or on-demand.")
    ] = None,
    poll_interval: Annotated[
        float, _option("Models", "Seconds between polls of the repository.", min=0.01)
    ] = 5.0,
    settle_time: Annotated[
        float, _option("Models", "Seconds that files must stay unchanged to be loaded.", min=0)
    ] = 2.0,
    kubernetes: Annotated[
        bool,
        typer.Option(
            "--kubernetes", help="Serve this pod's NPUModels too.", rich_help_panel="Models"
        ),
    ] = False,
    allow_source: Annotated[
        list[str] | None,
        _option("Models", "Where NPUModels may come from; builtin:// if none.", metavar="PREFIX"),
    ] = None,
    cache_dir: Annotated[Path | None, _option("Models", "Where compiled models are kept.")] = None,
    cache_limit: Annotated[
        int, _option("Models", "Bytes that the cache's folder may hold.", min=1)
    ] = 8192 * MIB,
    credentials_dir: Annotated[
        Path | None, _option("Models", "Sources' credentials: a file for each variable.")
    ] = None,
    precision: Precision = None,
    level: Level = None,
    keep_fp32: KeepFp32 = None,
    strict_fp16: StrictFp16 = False,
    weights: Weights = None,
    kv_cache_tokens: Annotated[
        int | None,
        typer.Option(
            help="Tokens in a language model's KV cache, on each NPC cluster. By default, what a "
            "quarter of the free memory holds.",
            min=1,
            max=2**31 - 1,
        ),
    ] = None,
    task: Annotated[
        str | None,
        _option(
            "Tasks",
            "embedding, reranking, text-classification, image-classification, transcription or "
            "none. By default, the model's files decide.",
        ),
    ] = None,
    pooling: Annotated[
        str | None,
        _option("Tasks", "mean, cls, max, mean_sqrt_len_tokens, weightedmean or lasttoken."),
    ] = None,
    normalise: Annotated[
        bool | None, _option("Tasks", "Whether embeddings are scaled to a length of 1.")
    ] = None,
    max_length: Annotated[
        int | None, _option("Tasks", "The most tokens in one text, or one pair.", min=1)
    ] = None,
    threads: Threads = None,
    host: Annotated[
        str, _option("Listening", "The address to listen on; '*' is all, IPv4 and IPv6.")
    ] = "127.0.0.1",
    http_port: Annotated[int, _port("inference over HTTP")] = 8000,
    grpc_port: Annotated[int, _port("inference over gRPC")] = 8001,
    metrics_port: Annotated[int, _port("Prometheus and probes")] = 8002,
    max_request_bytes: Annotated[
        int, _option("Limits", "The largest request, after inflation.", min=1, max=2**31 - 1)
    ] = 64 * MIB,
    max_queue_requests: Annotated[
        int, _option("Limits", "Requests that may wait for one model.", min=1)
    ] = 1024,
    max_queue_bytes: Annotated[
        int, _option("Limits", "Bytes of inputs that may wait for one model.", min=1)
    ] = 256 * MIB,
    queue_timeout: Annotated[
        float, _option("Limits", "Seconds that a request may wait to run. 0 is no limit.", min=0)
    ] = 60.0,
    memory_limit: Annotated[
        int | None,
        _option("Limits", "Bytes for the daemon and its workers. By default, the cgroup's.", min=1),
    ] = None,
    max_transfer_bytes: Annotated[
        int, _option("Limits", "Bytes of bodies being read and of answers not yet sent.", min=1)
    ] = 512 * MIB,
    drain_timeout: Annotated[
        float, _option("Limits", "Seconds to end accepted requests when stopping.", min=1)
    ] = 20.0,
    shutdown_delay: Annotated[
        float, _option("Limits", "Seconds to go on serving, unready, after SIGTERM.", min=0)
    ] = 0.0,
    max_connections: Annotated[
        int | None,
        _option("Connections", "For each protocol. By default, what descriptors allow.", min=1),
    ] = None,
    read_timeout: Annotated[float, _seconds("that a request may lag behind 16 KiB/s")] = 30.0,
    write_timeout: Annotated[float, _seconds("that an answer may lag behind 16 KiB/s")] = 30.0,
    idle_timeout: Annotated[float, _seconds("until an idle connection is closed")] = 300.0,
    max_connection_age: Annotated[float, _seconds("until a client must reconnect")] = 0.0,
    keepalive: Annotated[float, _seconds("between keepalive pings to a silent client")] = 60.0,
    sequences_per_connection: Annotated[
        bool,
        typer.Option(
            "--sequences-per-connection",
            help="Keep each sequence to one connection, as is safe behind a load balancer.",
            rich_help_panel="Connections",
        ),
    ] = False,
    tls_cert: Annotated[Path | None, _option("Security", "The server's certificate.")] = None,
    tls_key: Annotated[Path | None, _option("Security", "Its private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, _option("Security", "Admit only clients that this authority has signed.")
    ] = None,
    tls_peer_ca: Annotated[
        Path | None, _option("Security", "Forward only to daemons that this authority has signed.")
    ] = None,
    tls_peer_name: Annotated[
        str | None, _option("Security", "The name in those daemons' certificates.")
    ] = None,
    token_file: Annotated[Path | None, _option("Security", "Bearer tokens, one a line.")] = None,
    control_token_file: Annotated[
        Path | None, _option("Security", "The tokens that may load and unload models.")
    ] = None,
    triton_metrics: Annotated[
        bool, typer.Option("--triton-metrics", help="Export Triton's nv_inference_* names too.")
    ] = False,
    vllm_metrics: Annotated[
        bool, typer.Option("--vllm-metrics", help="Export vLLM's names for language models too.")
    ] = False,
    log_level: Annotated[
        Literal["info", "warning", "error"], typer.Option(help="The lowest level that is logged.")
    ] = "warning",
) -> None:
    """Serve models over gRPC and HTTP with the Open Inference Protocol and OpenAI's API."""
    from daemonkit.logs import log_as_json
    from npu.runtime.user_files.node_lists import node_names
    from serving.core.connection_limits import ConnectionLimits
    from serving.core.options import ModelOptions
    from serving.engines.queue import QueueLimits
    from serving.k8s.agent.settings import AgentSettings
    from serving.models.model_control import ControlMode, ControlSettings
    from serving.repository.arguments import spec_of_argument
    from serving.repository.folder import Repository
    from serving.security.credentials import Credentials
    from serving.security.source_credentials import SourceCredentials
    from serving.settings import Settings

    mode = ControlMode(model_control)
    if not model_repository and (not (sources or kubernetes) or mode is not ControlMode.NONE):
        raise InputError("give --model-repository DIR, or a MODEL and no --model-control")
    if allow_source and not kubernetes:
        raise InputError("--allow-source limits NPUModels, so it needs --kubernetes")
    if load_model and mode in (ControlMode.NONE, ControlMode.POLL):
        raise InputError("--load-model needs --model-control explicit or on-demand")
    if keep_fp32 and len(sources or ()) != 1:
        raise InputError("--keep-fp32 needs one MODEL; other models' configurations name their own")
    if (weights or kv_cache_tokens) and not sources:
        raise InputError(
            "--weights and --kv-cache-tokens need a MODEL; a configuration sets its own"
        )
    of_task = {"task": task, "pooling": pooling, "normalise": normalise, "max_length": max_length}
    if not sources and any(each is not None for each in of_task.values()):
        raise InputError(
            "--task, --pooling, --normalise and --max-length need a MODEL; a configuration sets "
            "its own"
        )
    check_threads(threads)
    if (
        mode is ControlMode.EXPLICIT
        and not control_token_file
        and (token_file or not _is_loopback(host))
    ):
        raise InputError("--model-control explicit needs --control-token-file on this daemon")
    log_as_json(log_level)

    own = {"weights": weights, "kv_cache_tokens": kv_cache_tokens, **of_task}
    options = ModelOptions.parse({**own, "keep_fp32": node_names(keep_fp32) or None})
    fixed = [spec_of_argument(source, options) for source in sources or ()]
    repository = Repository(model_repository) if model_repository else None
    allowed = allow_source or ["builtin://"]
    source_credentials = SourceCredentials(os.environ, credentials_dir)
    source_credentials.read()  # A mistake in them shows now, and not at some later download.
    settings = Settings(
        ControlSettings(fixed, repository, mode, load_model or (), poll_interval, settle_time),
        (cache_dir or writable_cache_dir("compiled")).absolute(),
        cache_limit_bytes=cache_limit,
        source_credentials=source_credentials,
        host=host,
        http_port=http_port,
        grpc_port=grpc_port,
        metrics_port=metrics_port,
        default_options=ModelOptions.parse(
            {"precision": precision, "level": level, "strict_fp16": strict_fp16}
        ),
        threads=threads,
        queue_limits=QueueLimits(max_queue_requests, max_queue_bytes, queue_timeout),
        max_request_bytes=max_request_bytes,
        credentials=Credentials(
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_client_ca=tls_client_ca,
            tls_peer_ca=tls_peer_ca,
            tls_peer_name=tls_peer_name,
            token_file=token_file,
            control_token_file=control_token_file,
        ),
        triton_metrics=triton_metrics,
        vllm_metrics=vllm_metrics,
        shutdown_delay_s=shutdown_delay,
        drain_timeout_s=drain_timeout,
        connection_limits=ConnectionLimits(
            read_timeout,
            write_timeout,
            idle_timeout,
            max_connection_age,
            keepalive,
            max_connections,
        ),
        sequences_per_connection=sequences_per_connection,
        memory_limit_bytes=memory_limit,
        max_transfer_bytes=max_transfer_bytes,
        agent_settings=AgentSettings.from_environ(os.environ, allowed) if kubernetes else None,
    )

    from serving.commands.process import run_until_stopped  # After the checks, as it is slow.

    run_until_stopped(settings)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
