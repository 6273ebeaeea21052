"""The "kernels" section of a .stcm file: JSON, `{"version": 1, "kernels": [...]}`.

Each kernel is a `custom_form.Definition`. The graph's `custom` nodes refer to it by position.

A file gets passed around and its errors reach a daemon's clients, so it names a kernel's source
files without their folders. Folders that an earlier release stored are dropped when it is opened.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import PurePath

import msgspec

from npu.compiler.custom.validation import check_definition
from npu.compiler.ir.custom_form import Definition
from npu.errors import ModelError
from npu.isa.instructions import Instruction
from npu.isa.origins import node_of, origin_of, source_of
from npu.isa.program import Phase, Program
from npu.isa.storage import stcm

# Raise it when `custom_form` gains something, and go on reading the earlier ones.
VERSION = 1


class _Section(msgspec.Struct):
    version: stcm.Count
    kernels: msgspec.Raw


def encode(kernels: Sequence[Definition]) -> bytes:
    stored = list(map(_without_folders, kernels))
    return msgspec.json.encode({"version": VERSION, "kernels": stored})


def decode(data: bytes) -> list[Definition]:
    try:
        section = msgspec.json.decode(data, type=_Section)
        if section.version > VERSION:
            raise ModelError(
                f"the file's kernels have version {section.version}, and this release reads up to "
                f"{VERSION}; upgrade stream-npu"
            )
        stored = msgspec.json.decode(section.kernels, type=list[Definition])
        kernels = list(map(_without_folders, stored))
        for each in kernels:
            check_definition(each)
    except stcm.SIGNS_OF_DAMAGE:
        raise stcm.damaged("a kernel is malformed") from None
    return kernels


def _without_folders(kernel: Definition) -> Definition:
    return msgspec.structs.replace(kernel, files=tuple(PurePath(x).name for x in kernel.files))


def without_source_folders(program: Program) -> Program:
    """The program, with the folders dropped from its instructions' source locations."""

    @cache
    def stripped(instruction: Instruction) -> Instruction:
        if (source := source_of(instruction.origin)) is None:
            return instruction
        source = source._replace(path=PurePath(source.path).name)
        return replace(instruction, origin=origin_of(node_of(instruction.origin), source))

    def phase(given: Phase) -> Phase:
        lists = (given.dma_in, given.dma_out, *given.npcs)
        dma_in, dma_out, *npcs = (tuple(map(stripped, each)) for each in lists)
        return replace(given, dma_in=dma_in, dma_out=dma_out, npcs=tuple(npcs))

    return replace(program, phases=tuple(map(phase, program.phases)))
