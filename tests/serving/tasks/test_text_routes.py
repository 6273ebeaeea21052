"""The routes of the text tasks, on a real daemon with tiny models."""

import base64
import json
import shlex
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

import numpy as np
import openai
import pytest

from npu.hardware.state.node import create_cards
from serving.api.tasks import answers
from serving.errors import ParameterError
from serving.tasks.tokenising import MAX_REQUEST_TOKENS, MAX_TEXTS
from tests.support.daemons import FREE_PORTS, STC, serve
from tests.support.manuals import code_blocks
from tests.support.serving import encoders
from tests.support.serving.encoders import MAX_LENGTH, embeddings_of, outputs_of, tokens_of
from tests.support.serving.text import openai_client, post

assert_close = partial(np.testing.assert_allclose, atol=1e-5, rtol=0)

TEXTS = ["", "a cat", "Où ça ?", "猫", "x" * (MAX_LENGTH - 2), "a cat"]
LONG = " ".join(["one two three"] * 2000) + " end"
EMBED, RERANK, CLASSIFY = "/v1/embeddings", "/v1/rerank", "/classify"
BASES = {
    EMBED: {"model": "embedder", "input": "a"},
    RERANK: {"model": "reranker", "query": "a", "documents": ["b"]},
    CLASSIFY: {"model": "classifier", "input": "a"},
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("text_tasks")
    create_cards(root / "cards", 1)
    folders = (
        encoders.write_embedder(root / "embedder"),
        encoders.write_embedder(root / "bare", {"modules.json": None}),
        encoders.write_embedder(root / "odd", {"modules.json": encoders.modules("LSTM")}),
        encoders.write_classifier(root / "reranker", ["score"], problem_type="regression"),
        encoders.write_classifier(root / "classifier"),
    )
    with serve(*folders, "--threads=1", STC_STATE_DIR=str(root / "cards")) as served:
        yield served
        assert served.metric("stc_serving_requests_total", outcome="internal_error") == 0


@pytest.fixture(scope="module")
def client(daemon):
    with openai_client(daemon) as made:
        yield made


def answer(daemon, path, **fields):
    status, found = post(daemon, path, BASES[path] | fields)
    assert status == 200, found
    return found


def refusal(daemon, path, **fields):
    status, found = post(daemon, path, BASES[path] | fields)
    assert status == 400, found
    return found["error"]


def vectors(daemon, **fields):
    return np.array([each["embedding"] for each in answer(daemon, EMBED, **fields)["data"]])


def test_each_form_of_input_gives_the_same_vectors_and_usage(client):
    ids, expected = [tokens_of(each).ids for each in TEXTS], embeddings_of(TEXTS)
    for given, rows in ((TEXTS, ids), (ids, ids), (TEXTS[0], ids[:1]), (ids[0], ids[:1])):
        found = client.embeddings.create(model="embedder", input=given)
        assert_close([each.embedding for each in found.data], expected[: len(rows)])
        assert [each.index for each in found.data] == list(range(len(rows)))
        assert found.usage.prompt_tokens == found.usage.total_tokens == sum(map(len, rows))


def test_the_manuals_client_prints_the_width(daemon, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ((_, code),) = code_blocks("tasks/text.md")
    code = code.replace("127.0.0.1:8000", daemon.http_address)
    exec(code.replace("all-MiniLM-L6-v2", "embedder"), {})
    assert capsys.readouterr().out == f"{encoders.WIDTH}\n"


def test_base64_is_accepted_and_holds_float32_so_a_vector_is_not_twice_as_long(daemon):
    (found,) = answer(daemon, EMBED, encoding_format="base64")["data"]
    decoded = np.frombuffer(base64.b64decode(found["embedding"]), "<f4")
    np.testing.assert_array_equal(decoded[None], vectors(daemon), strict=False)
    assert len(decoded) == encoders.WIDTH


@pytest.mark.parametrize("token", [6, 2, 9906, -1, len(encoders.VOCABULARY), 2**63])
def test_ids_of_another_tokeniser_name_langchains_setting(client, token):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        client.embeddings.create(model="embedder", input=[[5, token]])


@pytest.mark.parametrize("text", ["x" * (MAX_LENGTH - 1), LONG, [1, *[5] * MAX_LENGTH, 2]], ids=len)
def test_a_long_input_is_a_400_with_the_limit_and_not_a_500(daemon, text):
    error = refusal(daemon, EMBED, input=[text[:1] + text[-1:], text])
    assert f"input 1 is longer than the limit of {MAX_LENGTH} tokens" in error["message"]
    assert (error["param"], error["code"]) == ("input", "context_length_exceeded")


@pytest.mark.parametrize(
    ("fields", "most", "side"),
    [
        ({"truncate": True}, MAX_LENGTH, "right"),
        ({"truncate": True, "truncation_direction": "Left"}, MAX_LENGTH, "left"),
        ({"truncate_prompt_tokens": -1}, MAX_LENGTH, "right"),
        ({"truncate_prompt_tokens": 5, "truncation_side": "left"}, 5, "left"),
    ],
)
def test_truncation_keeps_the_special_tokens(daemon, fields, most, side):
    texts = [LONG, "a", " " * 1200 + LONG + " " * 1200]
    for given in (texts, [tokens_of(each).ids for each in texts]):
        found = vectors(daemon, input=given, **fields)
        assert_close(found, embeddings_of(texts, most=most, side=side))


def test_megabytes_with_few_tokens_are_not_all_read(daemon):
    text = "a" + " " * 2_000_000 + "b"
    assert refusal(daemon, EMBED, input=text)["code"] == "context_length_exceeded"
    assert_close(vectors(daemon, input=text, truncate=True), embeddings_of(["a"]))


def test_dimensions_cut_a_vector_and_then_normalise_it(daemon):
    whole = np.array([each.mean(axis=0) for each in outputs_of(TEXTS)])
    assert_close(vectors(daemon, input=TEXTS, dimensions=5), encoders.normalised(whole[:, :5]))
    assert_close(vectors(daemon, input=TEXTS, dimensions=5, normalize=False), whole[:, :5])


def test_a_prompt_is_chosen_by_name(daemon):
    assert_close(vectors(daemon, prompt_name="query"), embeddings_of(["q : a"]))
    assert '"query", "passage"' in refusal(daemon, EMBED, prompt_name="other")["message"]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_documents_come_best_first(daemon, path):
    documents = ["dogs bark", "", "cats purr", LONG]
    logits = np.ravel(outputs_of([("who ?", each) for each in documents], 1, most=32))
    order = np.argsort(-logits).tolist()
    body = {"model": "reranker", "query": "who ?", "truncate": True}
    body["documents"] = [{"text": documents[0]}, *documents[1:]]
    results = post(daemon, path, body)[1]["results"]
    assert [(x["index"], x["document"]["text"]) for x in results] == [
        (n, documents[n]) for n in order
    ]
    assert_close([x["relevance_score"] for x in results], 1 / (1 + np.exp(-logits[order])))
    few = {"top_n": 1, "return_documents": False, "raw_scores": True}
    best = {"index": order[0], "relevance_score": pytest.approx(logits.max(), abs=1e-5)}
    assert post(daemon, path, body | few)[1]["results"] == [best]
    assert post(daemon, path, body | {"top_n": -1})[1]["error"]["param"] == "top_n"


def test_texts_and_pairs_are_classified(daemon):
    texts = [*TEXTS, ["a", "b c"]]
    logits = np.array(outputs_of(texts, 3))
    found = answer(daemon, CLASSIFY, input=texts)["data"]
    assert_close([x["probs"] for x in found], np.exp(logits) / np.exp(logits).sum(1, keepdims=True))
    expected = [(n, encoders.LABELS[x], 3) for n, x in enumerate(logits.argmax(1))]
    assert [(x["index"], x["label"], x["num_classes"]) for x in found] == expected
    raw = answer(daemon, CLASSIFY, input=texts, use_activation=False)["data"]
    assert_close([x["probs"] for x in raw], logits)


def test_a_regression_with_one_label_has_no_sigmoid_unless_it_reranks(daemon):
    (found,) = answer(daemon, CLASSIFY, model="reranker")["data"]
    assert_close([found["probs"]], outputs_of(["a"], 1))


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        *((EMBED, {"input": x}, "input") for x in ([], ["a", [1]], [1, "a"], [[1.5]], [True], 3)),
        (EMBED, {"input": [[1], []]}, "input"),
        (EMBED, {"input": ["a"] * (MAX_TEXTS + 1)}, "input"),
        (EMBED, {"dimensions": encoders.WIDTH + 1}, "dimensions"),
        (EMBED, {"dimensions": 0}, "dimensions"),
        (EMBED, {"encoding_format": "int8"}, "encoding_format"),
        (EMBED, {"input": [1], "prompt_name": "query"}, "prompt_name"),
        (EMBED, {"input_type": "query"}, "input_type"),
        (EMBED, {"add_special_tokens": False}, "add_special_tokens"),
        (EMBED, {"truncate_prompt_tokens": MAX_LENGTH + 1}, "truncate_prompt_tokens"),
        (EMBED, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (EMBED, {"truncate_prompt_tokens": 2}, "input"),
        (EMBED, {"truncate_prompt_tokens": 1, "input": [1, 5, 2]}, "input"),
        (EMBED, {"truncate_prompt_tokens": 9, "truncate": False}, "truncate"),
        (EMBED, {"model": "reranker"}, "model"),
        (RERANK, {"model": "classifier"}, "model"),
        (RERANK, {"documents": []}, "documents"),
        (RERANK, {"documents": ["b" * 29]}, "documents"),
        (RERANK, {"documents": [{"image": "b"}]}, "documents"),
        (RERANK, {"documents": ["b"] * 2000, "query": LONG, "truncate": True}, "query"),
        (RERANK, {"max_tokens_per_doc": 5}, "max_tokens_per_doc"),
        (CLASSIFY, {"model": "embedder"}, "model"),
        (CLASSIFY, {"raw_scores": True, "use_activation": True}, "raw_scores"),
    ],
)
def test_what_is_not_honoured_is_a_400_that_names_its_field(daemon, path, fields, param):
    assert refusal(daemon, path, **fields)["param"] == param


def test_an_answer_has_a_limit():
    with pytest.raises(ParameterError, match="at most 1024 inputs of 4096 numbers each, got 1025"):
        answers.hold_values(None, 1025, 4096, "input")


def test_the_most_inputs_are_answered_in_order(daemon):
    texts = [TEXTS[n % 5] for n in range(MAX_TEXTS)]
    assert MAX_TEXTS * MAX_LENGTH < MAX_REQUEST_TOKENS
    assert_close(vectors(daemon, input=texts), embeddings_of(TEXTS)[np.arange(MAX_TEXTS) % 5])


def test_callers_together_get_their_own_vectors_and_nothing_compiles(daemon):
    def counts():
        names = "compilations", "task_inputs", "encoded_tokens"
        return np.array([daemon.metric(f"stc_serving_{x}_total", model="embedder") for x in names])

    random, before = Random(0), counts()
    words = ["".join(random.choices("abcXYZ ", k=random.randrange(22))) for _ in range(120)]
    requests = [words[n : n + random.randint(1, 4)] for n in range(0, len(words), 4)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda texts: vectors(daemon, input=texts), requests))
    texts = [text for each in requests for text in each]
    assert_close(np.concatenate(found), embeddings_of(texts))
    assert before[0] > 0
    assert list(counts() - before) == [0, len(texts), sum(len(tokens_of(x)) for x in texts)]


def test_what_was_assumed_is_in_the_metadata(daemon, client):
    assumed = "assumed pooling=mean, normalise=true, max_length=24, which its files do not state"
    assert client.models.retrieve("bare").assumptions == assumed
    assert_close(vectors(daemon, model="bare"), embeddings_of(["a"]))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{daemon.http_address}/v2/models/embedder") as page:
        assert json.load(page)["properties"] == {
            "task": "embedding",
            "max_length": "24",
            "pooling": "mean",
            "normalise": "true",
            "dimensions": "16",
        }


@pytest.mark.parametrize("model", ["embedder", "odd"])
def test_the_raw_tensors_are_served_with_a_task_or_a_broken_one(daemon, model):
    tokens = tokens_of("a cat")
    rows = np.array([tokens.ids, tokens.attention_mask, tokens.type_ids])[:, None]
    found = daemon.infer(model, dict(zip(encoders.INPUTS, rows, strict=True)))
    assert_close(found["last_hidden_state"], outputs_of(["a cat"]))


def test_the_400_says_why_a_model_has_no_task(daemon):
    assert "models.LSTM" in refusal(daemon, EMBED, model="odd")["message"]


@pytest.mark.parametrize(
    ("write", "flags", "key"),
    [
        (encoders.write_embedder, ["--pooling=cls", "--no-normalise", "--max-length=9"], "data"),
        (partial(encoders.write_classifier, labels=["score"]), [], "results"),
        (encoders.write_classifier, [], "data"),
    ],
    ids=["embedding", "reranking", "classification"],
)
def test_the_curl_line_at_the_start_works(tmp_path, write, flags, key):
    command = [STC, "serve", write(tmp_path / "m"), *FREE_PORTS, "--settle-time=0", *flags]
    with subprocess.Popen([*command, "--cache-dir", tmp_path], stdout=subprocess.PIPE) as process:
        try:
            line = next(x for x in process.stdout if x.startswith(b"try")).decode()
            curl = [*shlex.split(line)[1:], "-sf", "--noproxy", "*"]
            found = json.loads(subprocess.run(curl, check=True, capture_output=True).stdout)[key]
        finally:
            process.kill()
    assert found
    if flags:
        assert_close(found[0]["embedding"], outputs_of(["Hello"])[0][0])
