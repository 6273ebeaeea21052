"""What `stc serve` prints once it is ready. Scripts wait for the last line, the gRPC address."""

import json
import shlex
from ipaddress import ip_address

from daemonkit.address import Address
from serving.app import Daemon
from serving.models.served import ServedModel
from serving.settings import Settings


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
    if not (call := _call_of(model)):
        return None
    if ip_address(address.host).is_unspecified:
        address = Address("127.0.0.1", address.port)
    (route, arguments), credentials = call, settings.credentials
    url = f"{'https' if credentials.ssl_context() else 'http'}://{address}/{route}"
    token = ' -H "Authorization: Bearer $TOKEN"' if credentials.has_tokens else ""
    return shlex.join(["curl", url, *arguments]) + token


def _call_of(model: ServedModel) -> tuple[str, list[str]] | None:
    """Its route, and curl's arguments."""

    def as_json(**fields: object) -> list[str]:
        body = json.dumps({"model": model.name, **fields})
        return ["-H", "Content-Type: application/json", "-d", body]

    if model.generator and model.generator.tokeniser.has_chat_template:
        messages = [{"role": "user", "content": "Hello"}]
        return "v1/chat/completions", as_json(max_tokens=32, messages=messages)
    if model.generator:
        return "v1/completions", as_json(max_tokens=32, prompt="Once upon a time")
    documents, named = ["Dogs bark.", "Cats purr."], ["--form-string", f"model={model.name}"]
    calls = {
        "embedding": ("v1/embeddings", as_json(input="Hello")),
        "reranking": ("v1/rerank", as_json(query="What purrs?", documents=documents)),
        "text-classification": ("classify", as_json(input="What a good film")),
        "image-classification": ("classify", [*named, "-F", "top_k=5", "-F", "file=@cat.jpg"]),
        "transcription": ("v1/audio/transcriptions", [*named, "-F", "file=@speech.wav"]),
    }
    return calls.get(model.task.name) if model.task else None
