"""`/v1/rerank`, which is also `/rerank` and `/v2/rerank`."""

import uuid
from typing import Annotated

import msgspec
import numpy as np
from aiohttp import web

from npu.tasks.text.encoder import RowOptions
from serving.api.http.adapter import Json
from serving.api.http.call import HttpCall
from serving.api.tasks.answers import listing, usage
from serving.api.tasks.inputs import ScoreRequest, chosen_activation, read_request, tokenised
from serving.api.text.fields import MAX_TEXT_REQUEST_BYTES, invalid
from serving.api.text.prompts import naming_fields
from serving.models.served import ServedModel
from serving.tasks.text import Reranking
from serving.tasks.tokenising import check_count

# The query is tokenised again with each document.
MAX_QUERY_CHARACTERS = 8 * MAX_TEXT_REQUEST_BYTES


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class _Request(ScoreRequest, kw_only=True):
    query: str
    documents: list[str | _Document]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0  # As in vLLM, 0 is all of them.
    return_documents: bool = True


async def rerank(model: ServedModel, call: HttpCall) -> web.StreamResponse:
    task = model.task_of(Reranking, "rerank")
    request = await read_request(_Request, call)
    with naming_fields("documents"):
        check_count(count := len(request.documents))
    if len(request.query) > (most := MAX_QUERY_CHARACTERS // count):
        raise invalid("query", f"at most {most} characters for {count} documents; shorten it")
    options = RowOptions(activation=chosen_activation(request, task.text.relevance, task.width))
    texts = [each if isinstance(each, str) else each.text for each in request.documents]
    pairs = [(request.query, each) for each in texts]
    tokens = await tokenised(task, call, request, pairs, "documents")
    scores = (await task.rows(tokens, options))[:, 0]
    order = np.argsort(-scores, kind="stable")[: request.top_n or None].tolist()

    def result(index: int) -> Json:
        document = {"document": {"text": texts[index]}} if request.return_documents else {}
        return {"index": index, "relevance_score": float(scores[index]), **document}

    fields = {"id": f"rerank-{uuid.uuid4().hex}", "model": model.name, "usage": usage(tokens)}
    return await listing(call, fields, "results", map(result, order), 8 * len(order))
