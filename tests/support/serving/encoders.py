"""Tiny text encoders with their files, made without torch, and their rows by ONNX Runtime."""

import json
import string

import numpy as np
import onnx
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.onnx_models import ModelBuilder, normal, oracle_session

WIDTH, MAX_LENGTH, POSITIONS = 16, 24, 64
LABELS = ("bad", "so-so", "good")
PROMPTS = {"query": "q : ", "passage": "p : "}
_LETTERS = string.ascii_letters + ":.?"
VOCABULARY = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", *_LETTERS, *(f"##{x}" for x in _LETTERS)]
INPUTS = "input_ids", "attention_mask", "token_type_ids"


def tokeniser():
    """Each letter is a token. As MiniLM's does, its file asks for padding and truncation."""
    made = Tokenizer(models.WordPiece({x: n for n, x in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    made.add_special_tokens(VOCABULARY[:4])
    made.normalizer = normalizers.BertNormalizer(lowercase=False)
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    made.enable_padding(length=8, pad_id=3)
    made.enable_truncation(8)
    return made


def encoder(labels=0, seed=0):
    """Every token's state depends on its position, its type and all the others that count."""
    m = ModelBuilder()
    ids, mask, types = (m.input(name, ["batch", "tokens"], np.int64) for name in INPUTS)
    x = m.Gather(normal(len(VOCABULARY), WIDTH, seed=seed), ids)
    x = m.Add(x, m.Gather(normal(2, WIDTH, seed=1), types))
    length = m.Shape(ids, start=1)
    x = m.Add(x, m.Slice(normal(POSITIONS, WIDTH, seed=2), np.array([0]), length, np.array([0])))
    weights = m.Unsqueeze(m.Cast(mask, to=onnx.TensorProto.FLOAT), np.array([2]))
    context = m.Mul(m.ReduceSum(m.Mul(m.Tanh(x), weights), np.array([1])), 0.1)
    x = m.Tanh(m.MatMul(m.Add(x, context), normal(WIDTH, WIDTH, seed=3, scale=0.2)))
    if labels:
        x = m.MatMul(m.Gather(x, np.array(0), axis=1), normal(WIDTH, labels, seed=4))
    model = m.build(x)
    name = "logits" if labels else "last_hidden_state"
    model.graph.node[-1].output[0] = model.graph.output[0].name = name
    return model


def modules(*kinds):
    return [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{n}_{kind}" if n else ""}
        for n, kind in enumerate(("Transformer", *kinds))
    ]


def write_files(folder, files):
    """Each as JSON, unless it is bytes. None leaves it out."""
    for name, value in files.items():
        if value is not None:
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(value if isinstance(value, bytes) else json.dumps(value).encode())
    return folder


def _write(folder, model, files):
    common = {
        "model.onnx": model.SerializeToString(),
        "tokenizer.json": tokeniser().to_str().encode(),
        "tokenizer_config.json": {"model_max_length": 32, "pad_token": "[PAD]"},
    }
    return write_files(folder, common | files)


def write_embedder(folder, changes=None):
    """With mean pooling, normalisation and prompts."""
    files = {
        "config.json": {"architectures": ["BertModel"], "max_position_embeddings": POSITIONS},
        "modules.json": modules("Pooling", "Normalize"),
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": MAX_LENGTH},
        "config_sentence_transformers.json": {"prompts": PROMPTS},
    }
    return _write(folder, encoder(), files | (changes or {}))


def write_classifier(folder, labels=LABELS, **config):
    """With one label, it is a reranker."""
    config |= {"architectures": ["BertForSequenceClassification"]}
    config |= {"id2label": dict(enumerate(labels))}
    return _write(folder, encoder(len(labels)), {"config.json": config})


def tokens_of(text, most=None, side="right"):
    (made := tokeniser()).no_padding()
    made.enable_truncation(most or 10**6, direction=side)
    return made.encode(*[text] if isinstance(text, str) else text)


def outputs_of(texts, labels=0, **truncation):
    """For each text or pair alone."""
    session = oracle_session(encoder(labels))
    found = [tokens_of(each, **truncation) for each in texts]
    rows = ((x.ids, x.attention_mask, x.type_ids) for x in found)
    feeds = (dict(zip(INPUTS, np.array(each)[:, None], strict=True)) for each in rows)
    return [session.run(None, each)[0][0] for each in feeds]


def normalised(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def embeddings_of(texts, **truncation):
    return normalised(np.array([x.mean(axis=0) for x in outputs_of(texts, **truncation)]))
