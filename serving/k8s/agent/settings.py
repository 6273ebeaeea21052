"""The agent's settings: its pod's identity, and the sources that it may load."""

import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npu.errors import InputError
from npu.sources.policy import Prefix, SourcePolicy, parse_tokens

_IDENTITY = ("POD_NAMESPACE", "POD_NAME", "POD_UID", "POD_IP", "NODE_NAME")
_TOKENS, _AUTHORITY = "STC_SOURCE_TOKENS", "STC_SOURCE_AUTHORITY"


@dataclass(frozen=True)
class AgentSettings:
    """After `ready_timeout_s`, a new daemon turns ready even though some model is still loading."""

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
        return cls(namespace, pod, pod_uid, host, node, _source_policy(environ, allowed))


def _source_policy(environ: Mapping[str, str], allowed: Sequence[str]) -> SourcePolicy:
    try:
        prefixes = tuple(map(Prefix.parse, allowed))
    except InputError as error:
        raise InputError(f"--allow-source: {error}") from error
    try:
        tokens = parse_tokens(environ.get(_TOKENS, ""))
    except InputError as error:
        raise InputError(f"{_TOKENS}: {error}") from error
    if authority := environ.get(_AUTHORITY, ""):
        try:
            ssl.create_default_context(cadata=authority)
        except (ssl.SSLError, TypeError) as error:
            raise InputError(f"{_AUTHORITY}: expected certificates in PEM") from error
    return SourcePolicy(prefixes, tokens, authority)
