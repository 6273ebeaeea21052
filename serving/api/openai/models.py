"""`/v1/models`."""

from serving.api.http.adapter import Json
from serving.api.http.call import HttpCall
from serving.dataplane.local import LocalServer


async def list_models(server: LocalServer, _: HttpCall) -> Json:
    """Language models come first, since many tools call the first model unless told otherwise."""
    models = _described(server, await server.callable_models())
    generate = {each.name for each in server.served() if each.generator}
    return {"object": "list", "data": sorted(models, key=lambda each: each["id"] not in generate)}


async def describe_model(server: LocalServer, call: HttpCall) -> Json:
    if call.model not in await server.callable_models():
        server.loaded(call.model, "")  # It raises, and says what is served.
    return _described(server, [call.model])[0]


def _described(server: LocalServer, names: list[str]) -> list[Json]:
    """`max_model_len` is vLLM's. It and the task are known only of a model that is loaded here."""
    lengths = {x.name: x.generator and x.generator.context_length for x in server.served()}
    tasks = {x.name: x.task.metadata if x.task else {} for x in server.served()}
    lengths |= {name: int(x["max_length"]) for name, x in tasks.items() if "max_length" in x}
    common = {"object": "model", "created": int(server.started_s), "owned_by": server.name}
    return [
        {"id": name, **common, "max_model_len": lengths.get(name), **tasks.get(name, {})}
        for name in names
    ]
