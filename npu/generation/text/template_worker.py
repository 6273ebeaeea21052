"""The process that renders a chat template. Requests and replies are lines of JSON.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or filling
memory, which one filter or operator can do. Only the kernel's limits on a process stop both.
It is run as a file, and imports nothing of this package.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_MESSAGE_CHARACTERS = 500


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


def _reply(source: str, variables: dict[str, Any], max_characters: int) -> tuple[str, str]:
    """How it ended, and the text or what was wrong. A text past the limit is cut just after it."""
    try:
        return "text", _compiled(source).render(variables)[: max_characters + 1]
    except TemplateSyntaxError as error:
        return "invalid", f"line {error.lineno}: {error.message}"[:_MAX_MESSAGE_CHARACTERS]
    except MemoryError:
        return "memory", ""
    except Exception as error:
        return "failed", str(error)[:_MAX_MESSAGE_CHARACTERS]


def _serve(cpu_s: float, memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, cpu_s)  # Its signal ends the process.
        print(json.dumps(_reply(*json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]), int(sys.argv[2]))
