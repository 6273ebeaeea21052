"""Sends spoiled requests for the text tasks to a real daemon. Each is refused or answered."""

import base64

import pytest
from hypothesis import strategies as st

from npu.hardware.state.node import create_cards
from tests.fuzz.json_requests import DEPTHS, openai_case, spoiled
from tests.support.daemons import serve
from tests.support.serving import encoders

pytestmark = pytest.mark.slow

_TEXT = st.text(max_size=3)
_TEXTS = st.lists(_TEXT, min_size=1, max_size=3)
_IDS = st.lists(st.integers(0, len(encoders.VOCABULARY) - 1), min_size=1, max_size=3)
_IDS = _IDS.map(lambda ids: [1, *ids, 2])  # With [CLS] and [SEP].
_CUTS = {
    "truncate": st.just(True),
    "truncate_prompt_tokens": st.just(-1) | st.integers(5, encoders.MAX_LENGTH),
    "truncation_side": st.sampled_from(["left", "right"]),
}
_REQUESTS = {
    "/v1/embeddings": st.fixed_dictionaries(
        {
            "model": st.just("embedder"),
            "input": _TEXT | _TEXTS | _IDS | st.lists(_IDS, min_size=1, max_size=2),
        },
        optional=_CUTS
        | {"dimensions": st.integers(1, encoders.WIDTH), "normalize": st.booleans()}
        | {"encoding_format": st.sampled_from(["float", "base64"])},
    ),
    "/v1/rerank": st.fixed_dictionaries(
        {"model": st.just("reranker"), "query": _TEXT, "documents": _TEXTS},
        optional=_CUTS | {"top_n": st.integers(0, 4), "return_documents": st.booleans()},
    ),
    "/classify": st.fixed_dictionaries(
        {"model": st.just("classifier"), "input": _TEXT | _TEXTS | st.just([["a", "b"]])},
        optional=_CUTS | {"raw_scores": st.booleans()},
    ),
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("text_task_requests")
    create_cards(root / "cards", 1)
    folders = [encoders.write_embedder(root / "embedder")]
    folders += [encoders.write_classifier(root / "reranker", ["score"])]
    folders += [encoders.write_classifier(root / "classifier")]
    with serve(*folders, "--threads=1", STC_STATE_DIR=str(root / "cards")) as served:
        yield served
        assert served.metric("stc_serving_requests_total", outcome="internal_error") == 0


def check_answer(request, answer):
    if documents := request.get("documents"):
        scores = [each["relevance_score"] for each in answer["results"]]
        assert scores == sorted(scores, reverse=True)
        assert len(scores) == len(documents[: request.get("top_n") or None])
        return
    given = request["input"]
    count = 1 if isinstance(given, str) or isinstance(given[0], int) else len(given)
    assert [each["index"] for each in answer["data"]] == list(range(count))
    width = request.get("dimensions", encoders.WIDTH)
    for each in answer["data"]:
        if "probs" in each:
            assert len(each["probs"]) == len(encoders.LABELS)
        elif request.get("encoding_format") == "base64":
            assert len(base64.b64decode(each["embedding"])) == 4 * width
        else:
            assert len(each["embedding"]) == width


@pytest.mark.parametrize("path", _REQUESTS)
def test_a_request_is_refused_or_has_what_it_asks_for(fuzz, daemon, path):
    case = openai_case(daemon, path, check_answer)
    assert fuzz(case, spoiled(_REQUESTS[path]), quick=150).keys() >= DEPTHS
