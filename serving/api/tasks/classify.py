"""`/classify`."""

import time
import uuid
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from aiohttp import web
from msgspec import Meta

from npu.errors import quoted
from npu.isa.dtypes import Array
from npu.tasks.text.encoder import RowOptions
from serving.api.http.adapter import Json
from serving.api.http.call import HttpCall
from serving.api.tasks.answers import hold_values, listing, usage
from serving.api.tasks.images import read_images
from serving.api.tasks.inputs import ScoreRequest, chosen_activation, read_request, tokenised
from serving.api.text.calls import FormOrJsonCall
from serving.api.text.fields import invalid
from serving.api.text.prompts import naming_fields
from serving.models.served import ServedModel
from serving.tasks.images import ImageClassification
from serving.tasks.text import Classification
from serving.tasks.tokenising import check_count


class _Request(ScoreRequest, kw_only=True):
    input: str | list[str | tuple[str, str]]
    top_k: Annotated[int, Meta(ge=1)] | None = None


async def classify(model: ServedModel, call: FormOrJsonCall) -> web.StreamResponse:
    if isinstance(model.task, ImageClassification):
        return await _classify_images(model, model.task, call)
    task = model.task_of(Classification, "classify")
    if call.form:
        raise invalid("model", f"{quoted(model.name)} classifies text; send that as JSON")
    request = await read_request(_Request, call)
    texts = [request.input] if isinstance(request.input, str) else request.input
    with naming_fields("input"):
        check_count(len(texts))
    hold_values(call, len(texts), _values(task.width, request.top_k), "input")
    activation = chosen_activation(request, task.text.encoder.activation, task.width)
    tokens = await tokenised(task, call, request, texts, "input")
    scores = await task.rows(tokens, RowOptions(activation=activation))
    return await _classified(model, call, scores, task.text.labels, request.top_k, usage(tokens))


async def _classify_images(
    model: ServedModel, task: ImageClassification, call: FormOrJsonCall
) -> web.StreamResponse:
    files, is_base64, param, options = await read_images(call)
    hold_values(call, len(files), _values(len(task.labels), options.top_k), param)
    activation = chosen_activation(options, task.activation, len(task.labels))
    with naming_fields(param):
        scores = await task.classify(files, is_base64, activation)
    return await _classified(model, call, scores, task.labels, options.top_k, usage([]))


def _values(label_count: int, top_k: int | None) -> int:
    """What one input's entry takes, in numbers. A label and its score count as four."""
    return max(label_count, 4 * min(top_k or 0, label_count))


def _entry(scores: Array, labels: Sequence[str], top_k: int | None) -> Json:
    if not top_k:
        return {"label": labels[int(scores.argmax())], "probs": scores.tolist()}
    best = np.argsort(-scores, kind="stable")[:top_k]
    top = [{"label": labels[n], "score": float(scores[n])} for n in best.tolist()]
    return {"label": top[0]["label"], "top": top}


async def _classified(
    model: ServedModel,
    call: HttpCall,
    scores: Array,
    labels: Sequence[str],
    top_k: int | None,
    used: Json,
) -> web.StreamResponse:
    """vLLM's answer, for [inputs, labels] scores. With `top_k`, `top` replaces its `probs`."""
    data = (
        {"index": n, **_entry(x, labels, top_k), "num_classes": len(x)}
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
