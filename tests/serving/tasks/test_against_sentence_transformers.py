"""The text tasks, through a real daemon, against sentence-transformers and transformers."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.support import published
from tests.support.daemons import serve
from tests.support.exports import exported
from tests.support.serving import encoders
from tests.support.serving.text import openai_client, post

pytestmark = pytest.mark.model

assert_close = partial(np.testing.assert_allclose, atol=1e-4, rtol=0)

TEXTS = [
    "",
    "Où est la crème brûlée ? Ärger, niño, ŻÓŁĆ.",
    "今天天气很好，我们去公园散步吧。",  # noqa: RUF001
    " ".join((" ".join(published.SENTENCES[:1]).rstrip(".").split() * 40)[:254]),
    *published.SENTENCES,
]


def saved(folder, model, graph):
    """As its library saves it, with an ONNX file in place of the weights."""
    model.save_pretrained(str(folder))
    (folder / "model.safetensors").unlink()
    (folder / "onnx").mkdir()
    shutil.copy(graph, folder / "onnx/model.onnx")
    return folder


def test_minilm_gives_the_openai_client_the_same_vectors(tmp_path):
    from huggingface_hub import hf_hub_download
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(published.SENTENCE_MINILM, device="cpu")
    names = ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json"]
    names += ["config.json", "tokenizer.json", "tokenizer_config.json"]
    files = {x: Path(hf_hub_download(published.SENTENCE_MINILM, x)).read_bytes() for x in names}
    files["onnx/model.onnx"] = published.minilm_path().read_bytes()
    folder, expected = encoders.write_files(tmp_path / "described", files), reference.encode(TEXTS)
    assert len(reference.tokenizer(TEXTS[3])["input_ids"]) == 256
    with serve(folder, f"hf://{published.MINILM}") as daemon, openai_client(daemon) as client:
        for model in ("described", published.MINILM):
            for form in ({}, {"encoding_format": "float"}):  # The client asks for base64 unbidden.
                found = client.embeddings.create(model=model, input=TEXTS, **form).data
                assert_close([each.embedding for each in found], expected)
        body = {"model": "described", "input": TEXTS[3] + " more"}
        assert "limit of 256 tokens" in post(daemon, "/v1/embeddings", body)[1]["error"]["message"]
        (cut,) = post(daemon, "/v1/embeddings", body | {"truncate": True})[1]["data"]
        assert_close(cut["embedding"], reference.encode(body["input"]))


def test_the_reranker_gives_the_same_order_and_scores(tmp_path):
    import torch
    from sentence_transformers import CrossEncoder

    reference, query = CrossEncoder(published.RERANKER, device="cpu"), "When does the train go?"
    documents = [*TEXTS, TEXTS[3] * 9]
    pairs = reference.tokenizer(
        [query] * len(documents), documents, padding=True, truncation=True, return_tensors="pt"
    )
    with torch.no_grad():
        logits = reference.model(**pairs).logits.numpy().ravel()
    assert_close(reference.predict([(query, each) for each in documents]), logits)
    with serve(saved(tmp_path / "m", reference, exported("minilm_reranker"))) as daemon:
        body = {"model": "m", "query": query, "documents": documents, "truncate": True}
        results = post(daemon, "/v1/rerank", body)[1]["results"]
    assert [each["index"] for each in results] == np.argsort(-logits).tolist()
    assert_close([each["relevance_score"] for each in results], np.sort(logits)[::-1])


@pytest.mark.large
def test_a_published_classifier_gives_the_same_labels_and_scores(tmp_path):
    import transformers

    reference = transformers.pipeline("text-classification", published.SENTIMENT, device="cpu")
    texts = [*TEXTS, "A dull, lifeless film."]
    with serve(saved(tmp_path / "m", reference, exported("distilbert_sentiment"))) as daemon:
        check_classifier(daemon, "m", reference, texts)


def check_classifier(daemon, name, reference, texts):
    found = post(daemon, "/classify", {"model": name, "input": texts})[1]["data"]
    for ours, best_first in zip(found, reference(texts, top_k=None), strict=True):
        assert ours["label"] == best_first[0]["label"]
        assert_close(sorted(ours["probs"], reverse=True), [each["score"] for each in best_first])


def tiny_bert(folder, kind, **config):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"vocab_size": len(encoders.VOCABULARY), "num_attention_heads": 2}
    model = kind(transformers.BertConfig(**sizes, **config, initializer_range=0.3)).eval()
    model.save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate(encoders.VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    return model


def test_each_kind_of_classifier_gives_the_same_scores(tmp_path):
    import transformers

    from tests.support.torch_models import text_model

    kinds = "single_label_classification", "multi_label_classification", "regression"
    for kind in kinds:
        head = transformers.BertForSequenceClassification
        model = tiny_bert(tmp_path / kind, head, num_labels=3, problem_type=kind)
        (tmp_path / kind / "model.onnx").write_bytes(text_model(model))
    with serve(*(tmp_path / kind for kind in kinds), "--threads=1") as daemon:
        for kind in kinds:
            reference = transformers.pipeline("text-classification", str(tmp_path / kind))
            check_classifier(daemon, kind, reference, TEXTS[:3] + TEXTS[4:])


def test_every_module_gives_the_same_vectors_with_prompts_and_lower_case(tmp_path):
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    from tests.support.torch_models import text_model

    model = tiny_bert(tmp_path / "base", transformers.BertModel)
    (graph := tmp_path / "model.onnx").write_bytes(text_model(model, "last_hidden_state"))
    every = modules.Pooling.POOLING_MODES[::-1]
    heads = {
        "pooled": [modules.Pooling(16, every)],
        "unprompted": [modules.Pooling(16, every, include_prompt=False), modules.Normalize()],
        "dense": [
            modules.Pooling(16, "cls"),
            modules.Dense(16, 9),
            modules.Dense(9, 5, bias=False, activation_function=torch.nn.GELU()),
        ],
    }
    for name, head in heads.items():
        made = SentenceTransformer(
            modules=[modules.Transformer(str(tmp_path / "base"), max_seq_length=40), *head],
            prompts={"query": "Ask: ", "document": "Read this: "},
            default_prompt_name="document",
        )
        made.save(str(tmp_path / name), create_model_card=False)
        shutil.copy(graph, tmp_path / name)
    encoders.write_files(tmp_path / "dense", {"sentence_bert_config.json": {"do_lower_case": True}})
    texts = [*TEXTS, "A [SEP] B"]
    with serve(*(tmp_path / name for name in heads), "--threads=1") as daemon:
        for name in heads:
            reference = SentenceTransformer(str(tmp_path / name), device="cpu")
            for prompt in (None, "query"):
                body = {"model": name, "input": texts, "prompt_name": prompt, "truncate": True}
                found = post(daemon, "/v1/embeddings", body)[1]["data"]
                expected = reference.encode(texts, prompt_name=prompt)
                assert_close([each["embedding"] for each in found], expected)
