"""What transformers generates greedily in FP32, made in another process and cached."""

import hashlib
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from npu.files import atomic_write
from tests.support.exports import cache_folder
from tests.support.paths import REPOSITORY

TOKENS = 64


def greedy_references(repository, prompts):
    """For each prompt: its ids, the next tokens, their text, and each step's five best logits."""
    paths = []
    for prompt in prompts:
        key = json.dumps([repository, prompt, TOKENS, version("transformers")]).encode()
        paths.append(cache_folder() / f"greedy-{hashlib.sha256(key).hexdigest()[:16]}.json")
    if missing := {str(x): y for x, y in zip(paths, prompts, strict=True) if not x.exists()}:
        command = [sys.executable, "-m", __name__, repository, json.dumps(missing)]
        subprocess.run(command, cwd=REPOSITORY, check=True)
    return [json.loads(each.read_text()) for each in paths]


def _write(repository, prompts):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokeniser = AutoTokenizer.from_pretrained(repository)
    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    for path, prompt in prompts.items():
        if isinstance(prompt, str):
            given = tokeniser(prompt, return_tensors="pt")
        else:
            settings = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
            given = tokeniser.apply_chat_template(prompt, **settings)
        settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        result = model.generate(**given, max_new_tokens=TOKENS, **settings)
        tokens, best = result.sequences[0, -TOKENS:].tolist(), torch.cat(result.logits).topk(5)
        found = {
            "prompt": given["input_ids"][0].tolist(),
            "tokens": tokens,
            "text": tokeniser.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            ),
            "best_tokens": best.indices.tolist(),
            "best_logits": best.values.tolist(),
        }
        with atomic_write(Path(path)) as file:
            file.write(json.dumps(found).encode())


if __name__ == "__main__":
    _write(sys.argv[1], json.loads(sys.argv[2]))
