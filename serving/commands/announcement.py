"""What `stc serve` prints once it is ready. Scripts wait for the last line, the gRPC address."""

import json
import shlex
from ipaddress import ip_address

from daemonkit.address import Address
from serving.app import Daemon
from serving.models.served import ServedModel
from serving.settings import Settings

_TASK_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "embedding": ("v1/embeddings", {"input": "Hello"}),
    "reranking": ("v1/rerank", {"query": "What purrs?", "documents": ["Dogs bark.", "Cats purr."]}),
    "text-classification": ("classify", {"input": "What a good film"}),
}


def announcement(daemon: Daemon, settings: Settings, npc_clusters: int) -> str:
    lines, served = [], daemon.local.served()
    for each in served:
        kind = f"context: {each.generator.context_length} tokens" if each.generator else None
        precision = each.model.precision if each.model else "no graph"
        details = f"{kind or precision}, NPC clusters: {npc_clusters}"
        lines.append(f"model    {each.name} ({details})")
    if example := next(filter(None, (_example(x, daemon.http, settings) for x in served)), None):
        lines.append(f"try      {example}")
    lines.append(f"metrics  http://{daemon.metrics}/metrics")
    return "\n".join([*lines, f"HTTP     {daemon.http}", f"gRPC     {daemon.grpc}"])


def _example(model: ServedModel, address: Address, settings: Settings) -> str | None:
    """A command that calls a language model, or a model's task."""
    body: dict[str, object] = {"model": model.name}
    if model.task and model.task.name in _TASK_EXAMPLES:
        route, fields = _TASK_EXAMPLES[model.task.name]
        body |= fields
    elif not model.generator:
        return None
    elif model.generator.tokeniser.has_chat_template:
        route = "v1/chat/completions"
        body |= {"max_tokens": 32, "messages": [{"role": "user", "content": "Hello"}]}
    else:
        route = "v1/completions"
        body |= {"max_tokens": 32, "prompt": "Once upon a time"}
    if ip_address(address.host).is_unspecified:
        address = Address("127.0.0.1", address.port)
    credentials = settings.credentials
    url = f"{'https' if credentials.ssl_context() else 'http'}://{address}/{route}"
    command = ["curl", url, "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    token = ' -H "Authorization: Bearer $TOKEN"' if credentials.has_tokens else ""
    return shlex.join(command) + token
