"""The agent's settings: its pod's identity, and the sources that it may load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npu.errors import InputError
from npu.sources.policy import Prefix, SourcePolicy

_IDENTITY = ("POD_NAMESPACE", "POD_NAME", "POD_UID", "POD_IP", "NODE_NAME")


@dataclass(frozen=True)
class AgentSettings:
    """A new daemon waits `ready_timeout_s` for the models that no daemon has ever served."""

    namespace: str
    pod: str
    pod_uid: str
    host: str
    node: str
    policy: SourcePolicy
    ready_timeout_s: float = 120.0

    @classmethod
    def from_environ(cls, environ: Mapping[str, str], allowed: Sequence[str]) -> "AgentSettings":
        if missing := [name for name in _IDENTITY if not environ.get(name)]:
            raise InputError(f"--kubernetes needs {', '.join(missing)} from the downward API")
        namespace, pod, pod_uid, host, node = (environ[name] for name in _IDENTITY)
        try:
            policy = SourcePolicy(tuple(map(Prefix.parse, allowed)))
        except InputError as error:
            raise InputError(f"--allow-source: {error}") from error
        return cls(namespace, pod, pod_uid, host, node, policy)
