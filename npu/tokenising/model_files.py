"""Reads the JSON files that come with a model."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from npu.errors import ModelError

# Python's objects can take 30 times the size of their JSON. tokenizer.json is not read here.
MAX_JSON_BYTES = 4 << 20

Files = Mapping[str, bytes]
_T = TypeVar("_T")


def file_text(files: Files, name: str) -> str:
    try:
        return files[name].decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ModelError(f"the model's {name} is not UTF-8 text") from None


def json_object(files: Files, name: str) -> dict[str, Any]:
    """Empty if the model has no such file."""
    if len(files.get(name, b"")) > MAX_JSON_BYTES:
        raise ModelError(f"the model's {name} is over the limit of {MAX_JSON_BYTES >> 20} MiB")
    try:
        found = json.loads(file_text(files, name)) if name in files else {}
    except (ValueError, RecursionError) as error:
        raise ModelError(f"the model's {name} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ModelError(f"the model's {name} must hold a JSON object")
    return found


def parsed(files: Files, name: str, kind: type[_T]) -> _T:
    """A file that is absent gives the defaults."""
    try:
        return msgspec.convert(json_object(files, name), kind)
    except msgspec.ValidationError as error:
        raise ModelError(f"cannot read {name}: {error}") from None


def special_tokens(files: Files) -> dict[str, str]:
    """Such as `{"eos_token": "</s>"}`. As in transformers, the map counts only in older models."""
    named = json_object(files, "tokenizer_config.json")
    if "added_tokens_decoder" not in named:
        named |= json_object(files, "special_tokens_map.json")
    tokens = {name: each for name, each in named.items() if name.endswith("_token")}
    texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in tokens.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def configured_eos_ids(files: Files) -> set[int]:
    """Every id that any of the model's configurations says ends a text."""
    sections = {
        name: json_object(files, name) for name in ("config.json", "generation_config.json")
    }
    sections["genai_config.json"] = json_object(files, "genai_config.json").get("model", {})
    found: set[int] = set()
    for name, section in sections.items():
        value = section.get("eos_token_id") if isinstance(section, dict) else None
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if any(type(each) is not int for each in ids):
            raise ModelError(f"eos_token_id in the model's {name} must be an id or a list of ids")
        found.update(ids)
    return found
