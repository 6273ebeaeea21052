"""`/classify`."""

import time
import uuid
from collections.abc import Sequence

from aiohttp import web

from npu.isa.dtypes import Array
from npu.tasks.text.encoder import RowOptions
from serving.api.http.adapter import Json
from serving.api.http.call import HttpCall
from serving.api.tasks.answers import hold_values, listing, usage
from serving.api.tasks.inputs import ScoreRequest, read_request, tokenised
from serving.api.text.prompts import naming_fields
from serving.models.served import ServedModel
from serving.tasks.text import Classification
from serving.tasks.tokenising import check_count


class _Request(ScoreRequest, kw_only=True):
    input: str | list[str | tuple[str, str]]


async def classify(model: ServedModel, call: HttpCall) -> web.StreamResponse:
    task = model.task_of(Classification, "classify")
    request = await read_request(_Request, call)
    texts = [request.input] if isinstance(request.input, str) else request.input
    with naming_fields("input"):
        check_count(len(texts))
    hold_values(call, len(texts), task.width, "input")
    options = RowOptions(activation=request.activation(task))
    tokens = await tokenised(task, call, request, texts, "input")
    scores = await task.rows(tokens, options)
    return await classified(model, call, scores, task.text.labels, usage(tokens))


async def classified(
    model: ServedModel, call: HttpCall, scores: Array, labels: Sequence[str], used: Json
) -> web.StreamResponse:
    """vLLM's answer, for [inputs, labels] scores."""
    data = (
        {"index": n, "label": labels[x.argmax()], "probs": x.tolist(), "num_classes": len(x)}
        for n, x in enumerate(scores)
    )
    fields = {
        "id": f"classify-{uuid.uuid4().hex}",
        "object": "list",
        "created": int(time.time()),
        "model": model.name,
        "usage": used,
    }
    return await listing(call, fields, "data", data, scores.size + 8 * len(scores))
