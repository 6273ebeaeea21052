"""The encoder of flan-t5-small, whose residual stream outgrows FP16."""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.exports import exported

REPOSITORY = "google/flan-t5-small"


def path():
    return exported("flan_t5_small_encoder", __name__)


def inputs(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(list(sentences))
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
    }


def flan_t5_small_encoder():
    import torch
    from transformers import T5EncoderModel

    from tests.support.torch_models import export

    model = T5EncoderModel.from_pretrained(REPOSITORY, attn_implementation="eager")
    axes = {0: "batch", 1: "tokens"}
    examples = {name: (torch.from_numpy(x), axes) for name, x in inputs(["a b c", "d"]).items()}
    return export(model, lambda m, *x: m(*x)[0], examples, ["last_hidden_state"])
