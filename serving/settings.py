"""All that a daemon is started with. Only `commands/` reads flags and the environment."""

from dataclasses import dataclass, field
from pathlib import Path

from npu.hardware.spec import MIB
from serving.core.connection_limits import ConnectionLimits
from serving.core.options import ModelOptions
from serving.engines.queue import QueueLimits
from serving.k8s.agent.settings import AgentSettings
from serving.models.compile_cache import MAX_CACHE_BYTES
from serving.models.model_control import ControlSettings
from serving.security.credentials import Credentials
from serving.security.source_credentials import SourceCredentials


@dataclass(frozen=True)
class Settings:
    """Port 0 picks a free one."""

    control: ControlSettings
    cache_dir: Path
    cache_limit_bytes: int = MAX_CACHE_BYTES
    source_credentials: SourceCredentials = field(default_factory=SourceCredentials)
    host: str = "127.0.0.1"
    http_port: int = 0
    grpc_port: int = 0
    metrics_port: int = 0
    default_options: ModelOptions = field(default_factory=ModelOptions)
    threads: int | None = None
    queue_limits: QueueLimits = field(default_factory=QueueLimits)
    max_request_bytes: int = 64 * MIB
    credentials: Credentials = field(default_factory=Credentials)
    triton_metrics: bool = False
    vllm_metrics: bool = False
    shutdown_delay_s: float = 0.0
    drain_timeout_s: float = 20.0
    connection_limits: ConnectionLimits = field(default_factory=ConnectionLimits)
    sequences_per_connection: bool = False
    memory_limit_bytes: int | None = None
    max_transfer_bytes: int = 512 * MIB
    agent_settings: AgentSettings | None = None
