"""A model's chat template, rendered in Jinja's sandbox with transformers' settings."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from npu.errors import InputError, ModelError, plain, quoted
from npu.tokenising.model_files import Files, file_text, json_object, special_tokens

_MAX_MESSAGE_CHARACTERS = 500


class ChatTemplate:
    def __init__(self, files: Files) -> None:
        self._sources = _sources(files)
        self._defaults = {**special_tokens(files), "tools": None, "documents": None}
        self.exists = "default" in self._sources

    def render(self, variables_json: str, quote: Callable[[object], object]) -> str:
        """The template sees the messages as `quote` returns them."""
        if not self.exists:
            raise InputError(
                "the model has no chat template, so it cannot take messages; give it a plain "
                "prompt to continue, or use its instruction-tuned version"
            )
        try:
            variables = self._defaults | json.loads(variables_json)
            variables["messages"] = quote(variables["messages"])
            has_tools = variables["tools"] is not None and "tool_use" in self._sources
            source = self._sources["tool_use" if has_tools else "default"]
            return _compiled(source).render(variables)
        except TemplateSyntaxError as error:
            problem = plain(f"line {error.lineno}: {error.message}"[:_MAX_MESSAGE_CHARACTERS])
            raise ModelError(f"the model's chat template is not valid Jinja: {problem}") from None
        except MemoryError:
            raise
        except Exception as error:
            reason = quoted(str(error)[:_MAX_MESSAGE_CHARACTERS])
            raise InputError(f"the model's chat template refused the messages: {reason}") from None


def _sources(files: Files) -> dict[str, str]:
    """The model's templates, by name."""
    if "chat_template.jinja" in files:
        return {"default": file_text(files, "chat_template.jinja")}
    found = json_object(files, "tokenizer_config.json").get("chat_template") or {}
    if isinstance(found, str):
        return {"default": found}
    if isinstance(found, list) and all(isinstance(each, dict) for each in found):
        found = {str(each.get("name")): each.get("template") for each in found}
    if not isinstance(found, dict) or not all(isinstance(x, str) for x in found.values()):
        raise ModelError(
            "chat_template in the model's tokenizer_config.json must be a template, or a list of "
            "named ones"
        )
    return found


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@cache
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    functions = {"raise_exception": _refuse, "strftime_now": lambda x: datetime.now().strftime(x)}
    return environment.from_string(source, functions)
