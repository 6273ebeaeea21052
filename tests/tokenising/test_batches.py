"""An encoder's tokens against transformers', where tokenizer.json and its settings disagree."""

import string
from contextlib import closing

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from npu.tokenising.batches import BatchTokeniser
from tests.support.serving.encoders import tokeniser, write_files

pytestmark = pytest.mark.model

TEXTS = ["Où est Ann ?", " a  b\n", "猫猫 a", "a [SEP] b </s>", "x y z " * 9, ("a b", "C")]
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def word_pieces(side="right"):
    (made := tokeniser()).enable_truncation(8, direction=side)
    return made


def with_markers(model, pre_tokeniser):
    made = Tokenizer(model)
    made.add_special_tokens(_SPECIAL)
    made.pre_tokenizer = pre_tokeniser
    made.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return made


def byte_pairs():
    tokens = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    model = models.BPE({each: n for n, each in enumerate(tokens)}, [])
    return with_markers(model, pre_tokenizers.ByteLevel(add_prefix_space=False))


def sentence_pieces():
    """As older versions wrote it, with a token for a space at the end."""
    model = models.Unigram([(each, -1) for each in (*_SPECIAL, "▁", *string.ascii_letters)], 3)
    made = with_markers(model, pre_tokenizers.Metaspace())
    made.normalizer = normalizers.Replace("\n", " ")
    return made


@pytest.mark.parametrize(
    ("make", "model_type", "settings"),
    [
        (word_pieces, "bert", {}),
        (word_pieces, "bert", {"do_lower_case": False, "strip_accents": True}),
        (word_pieces, "bert", {"tokenize_chinese_chars": False, "split_special_tokens": True}),
        (word_pieces, "bert", {"model_input_names": ["input_ids", "attention_mask"]}),
        (word_pieces, "bert", {"tokenizer_class": "TokenizersBackend", "do_lower_case": True}),
        (word_pieces, "roberta", {"tokenizer_class": "BertTokenizerFast"}),
        (word_pieces, "bert", {"truncation_side": "left"}),
        (lambda: word_pieces("left"), "bert", {}),
        (byte_pairs, "roberta", {}),
        (byte_pairs, "roberta", {"add_prefix_space": True}),
        (sentence_pieces, "bert", {"tokenizer_class": "XLMRobertaTokenizer"}),
    ],
)
def test_the_settings_win_as_in_transformers(tmp_path, make, model_type, settings):
    from transformers import AutoTokenizer

    made = make()
    padding_id = 3 if made.padding else 1
    files = {"tokenizer.json": made.to_str().encode(), "tokenizer_config.json": settings}
    files["config.json"] = {"model_type": model_type, "pad_token_id": padding_id}
    reference = AutoTokenizer.from_pretrained(write_files(tmp_path, files))
    expected = reference(TEXTS, truncation=True, max_length=24)
    ids = expected["input_ids"]
    type_ids = expected.get("token_type_ids") or [[0] * len(each) for each in ids]
    with closing(BatchTokeniser({x: (tmp_path / x).read_bytes() for x in files}, False)) as ours:
        assert ours.padding_id == reference.pad_token_id
        ours.close()  # The process that it starts next must have the settings too.
        assert ours.encode(TEXTS, 24, ours.truncation_side) == [*zip(ids, type_ids, strict=True)]
