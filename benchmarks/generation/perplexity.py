"""How much `--weights int8` and `int4` raise perplexity, beside llama.cpp's Q8_0 and Q4_0.

Each engine is compared with its own result for the published weights. The texts are English that
comes with Python and Debian. Name repositories to measure only those.
"""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from scipy.special import log_softmax
from tokenizers import Tokenizer

from benchmarks.generation.gguf_files import checkpoint_folder, gguf_file, run_llama_tool
from benchmarks.support.tables import bar, table
from npu.runtime.load import load_model
from tests.support.checkpoints import compile_folder, logits_of

REPOSITORIES = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
LICENCES = Path("/usr/share/common-licenses")
PASSAGE_TOKENS, PASSAGES_OF_A_TEXT = 256, 4
MOST_RISE_WITH_INT8 = 0.01


def texts():
    found = {"Python's objects": topics["objects"] + topics["naming"]}
    found["Python's types"] = topics["types"]
    found |= {name: (LICENCES / name).read_text() for name in ("GPL-3", "Artistic")}
    return {name: " ".join(text.split()) for name, text in found.items()}


def passages_of(folder):
    tokeniser = Tokenizer.from_file(str(folder / "tokenizer.json"))
    length = PASSAGE_TOKENS * PASSAGES_OF_A_TEXT
    tokens = [tokeniser.encode(each).ids[:length] for each in texts().values()]
    return np.reshape(tokens, (-1, PASSAGE_TOKENS)).tolist()


def our_losses(folder, weights, passages):
    """The mean negative log-likelihood of each passage, and the size of the weights."""
    compiled = compile_folder(folder, weights=weights)
    model, losses = load_model(compiled), []
    for tokens in passages:
        logits = logits_of(model, compiled.decoder, tokens, [len(tokens)])[:-1]
        losses.append(-log_softmax(logits, axis=1)[np.arange(len(logits)), tokens[1:]].mean())
    model.close()
    return losses, len(compiled.weights)


def llama_losses(repository, kind, passages):
    path = gguf_file(repository, kind)
    losses = json.loads(run_llama_tool("score", path, json.dumps(passages)))
    return losses, path.stat().st_size


def measure(repository):
    folder = checkpoint_folder(repository)
    passages = passages_of(folder)
    ours = {x or "as published": our_losses(folder, x, passages) for x in (None, "int8", "int4")}
    peer = {
        f"llama.cpp {x}": llama_losses(repository, x, passages) for x in ("F32", "Q8_0", "Q4_0")
    }
    rows, rises = [], {}
    for results in (ours, peer):
        exact, _ = next(iter(results.values()))
        for name, (losses, size_bytes) in results.items():
            by_text = np.subtract(losses, exact).reshape(-1, PASSAGES_OF_A_TEXT).mean(1)
            rises[name] = np.expm1(by_text.mean())
            shown = [f"{each:+.2%}" for each in (rises[name], *np.expm1(by_text))]
            rows.append((name, f"{size_bytes / 1e6:.0f}", f"{np.exp(np.mean(losses)):.3f}", *shown))
    print(f"{repository}, {len(passages)} passages of {PASSAGE_TOKENS} tokens\n")
    table(["weights", "MB", "perplexity", "rise", *texts()], rows)
    print(bar(f"int8 within {MOST_RISE_WITH_INT8:.0%}", rises["int8"] <= MOST_RISE_WITH_INT8))
    print(bar("int4 within Q4_0", rises["int4"] <= rises["llama.cpp Q4_0"]), end="\n\n")


if __name__ == "__main__":
    for each in sys.argv[1:] or REPOSITORIES:
        measure(each)
