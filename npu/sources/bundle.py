"""A bundle: the files that make one model, in one folder and at one revision.

A *selector* picks them, by asking a `Folder` for each file that it wants. So one rule serves for a
folder on disk and for a repository on the Hub, of which nothing else is downloaded.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Protocol

from npu.errors import ModelError, quoted
from npu.sources.local.paths import stays_inside
from npu.sources.transfers import SourceDownError

USUAL_FILES = ("onnx/model.onnx", "model.onnx")


@dataclass(frozen=True)
class Bundle:
    """The names are relative to `folder`. It has either a `graph` or the `shards` of a checkpoint.

    `graph` is an ONNX file, with its external data beside it, or a .stcm file. `settings` are text
    files that the compiled model keeps, such as its tokeniser. `problem` says why an ONNX file
    comes without them, if they could not be got, and `is_outage` that its source was down. If it
    has `decoders`, which are ONNX files too, its `graph` is their encoder.
    """

    folder: Path
    graph: str = ""
    shards: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    is_language_model: bool = False
    problem: str = ""
    decoders: tuple[str, ...] = ()
    is_outage: bool = False

    @classmethod
    def of_file(cls, path: Path) -> "Bundle":
        return cls(path.parent, path.name)

    @property
    def graph_path(self) -> Path:
        return self.folder / self.graph

    @property
    def graphs(self) -> tuple[str, ...]:
        return (*filter(None, [self.graph]), *self.decoders)

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.graphs, *self.shards, *self.settings)


class Folder(Protocol):
    """`str` gives its path or address, with a slash at the end."""

    def has(self, name: str) -> bool:
        """Whether there is such a file. If so, it is on disk now."""

    def root_of(self, name: str) -> Path:
        """The folder on disk under which a file that it has goes by that name."""

    def lacking(self, explanation: str) -> ModelError:
        """The error for a model whose files are not all there."""


Selector = Callable[[Folder], Bundle]
SettingsSelector = Callable[[Folder], tuple[str, ...]]


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def __str__(self) -> str:
        return f"{self.path}/"

    def has(self, name: str) -> bool:
        """A broken link counts, so that it is reported and not passed over."""
        if not os.path.lexists(self.path / name):
            return False
        if not stays_inside(self.path, name):
            raise ModelError(f"{self.path}: {quoted(name)} leads outside its folder")
        return True

    def root_of(self, name: str) -> Path:
        return self.path

    def lacking(self, explanation: str) -> ModelError:
        return ModelError(f"{self.path}: {explanation}")


def first_of(folder: Folder, names: Iterable[str]) -> str | None:
    return next(filter(folder.has, names), None)


def select_usual_file(folder: Folder) -> Bundle:
    if name := first_of(folder, USUAL_FILES):
        return Bundle(folder.root_of(name), name)
    raise folder.lacking(usual_files_not_found(folder))


def with_settings(bundle: Bundle, select: SettingsSelector | None, folder: Folder) -> Bundle:
    """Add the settings that come with its ONNX file, or else the reason why they cannot."""
    if not select or bundle.settings or bundle.graph.endswith(".stcm"):
        return bundle
    try:
        return replace(bundle, settings=select(folder))
    except SourceDownError:
        raise
    except ModelError as error:
        return replace(bundle, problem=str(error).removeprefix(f"{str(folder)[:-1]}: "))


def name_in_its_model(path: PurePath) -> str:
    """A repository keeps its ONNX files in `onnx/`, and their settings in the folder above."""
    return f"onnx/{path.name}" if path.parent.name == "onnx" else path.name


def usual_files_not_found(folder: Folder) -> str:
    return (
        f"{' and '.join(USUAL_FILES)} were not found; name another file as {folder}path/file.onnx"
    )
