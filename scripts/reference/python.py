"""python.md: the signature and the docstring's first paragraph of each public name.

Signatures come from the source text, since evaluated annotations name private modules and print
differently in each release of Python and NumPy.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import npu
from scripts.reference.markdown import document

# Users get the other classes' instances from the library, so those constructors are private.
_CONSTRUCTED = {"InferenceSession", "Stream", "TextGenerator"}


def page() -> str:
    return document(
        "Python API",
        "The signatures of [the public names](public.md#python). For examples, see "
        "[running models](../models/running.md), [the host API](../programming/host.md), "
        "[generating text](../generation/python.md), "
        "[custom kernels](../programming/kernels.md) and "
        "[Fourier transforms](../programming/fft.md).",
        *_module(npu),
    )


def _module(module: ModuleType) -> Iterator[str]:
    members = {name: getattr(module, name) for name in module.__all__}
    yield f"## `{module.__name__}`"
    for name, member in members.items():
        if inspect.isclass(member):
            yield f"### `{module.__name__}.{name}`"
            yield from _class(name, member)
        elif not inspect.ismodule(member):
            yield f"### `{module.__name__}.{name}`"
            yield _code(_signature(name, member)) if inspect.isroutine(member) else ""
            yield _summary(member)
    for member in filter(inspect.ismodule, members.values()):
        yield from _module(member)


def _class(name: str, cls: type) -> Iterator[str]:
    if name in _CONSTRUCTED:
        yield _code(_signature(name, cls.__init__).removesuffix(" -> None"))
    elif issubclass(cls, Exception):
        yield f"Subclass of {', '.join(f'`{base.__name__}`' for base in cls.__bases__)}."
    yield _summary(cls)
    ours = [each for each in reversed(cls.__mro__) if each.__module__.startswith("npu.")]
    members = {
        k: v for each in ours for k, v in (inspect.get_annotations(each) | vars(each)).items()
    }
    yield "\n".join(_member(cls, each) for each in members if not each.startswith("_"))


def _member(cls: type, name: str) -> str:
    member = getattr(cls, name, None)
    if inspect.isroutine(member):
        spelling, summary = _signature(name, member), _summary(member)
    else:
        spelling, summary = name, _summary(member) if isinstance(member, property) else ""
    return f"- `{spelling}`: {summary}" if summary else f"- `{spelling}`"


def _signature(name: str, function: Any) -> str:
    function = inspect.unwrap(function)
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    arguments = definition.args
    for group in (arguments.posonlyargs, arguments.args):
        group[:] = [each for each in group if each.arg not in ("self", "cls")]
    # A default that is the name of a constant would mean nothing to the reader.
    arguments.defaults = [ast.Constant(each) for each in function.__defaults__ or ()]
    keywords = function.__kwdefaults__ or {}
    arguments.kw_defaults = [
        ast.Constant(keywords[each.arg]) if each.arg in keywords else None
        for each in arguments.kwonlyargs
    ]
    returns = f" -> {ast.unparse(definition.returns)}" if definition.returns else ""
    return f"{name}({ast.unparse(arguments)}){returns}"


def _summary(member: Any) -> str:
    return " ".join(inspect.cleandoc(member.__doc__ or "").partition("\n\n")[0].split())


def _code(text: str) -> str:
    lines = textwrap.fill(text, 110, subsequent_indent="    ", break_on_hyphens=False)
    return f"```text\n{lines}\n```"
