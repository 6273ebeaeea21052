"""The table of built-in backends."""

import logging
from collections.abc import Collection
from pathlib import Path

from npu.errors import ModelError, quoted
from npu.sources.bundle import Bundle, Folder
from npu.sources.local.bundle_files import read_settings
from serving.backends.audio import LOG_MEL, WAVEFORM
from serving.backends.backend import BackendKind
from serving.backends.images import IMAGE_BACKEND
from serving.backends.text import TEXT_BACKENDS
from serving.core.config import BuiltInBackend
from serving.repository.config import misspelling

_log = logging.getLogger(__name__)

KINDS: tuple[BackendKind, ...] = (IMAGE_BACKEND, *TEXT_BACKENDS, WAVEFORM, LOG_MEL)


def kind_of(backend: BuiltInBackend) -> BackendKind:
    for kind in KINDS:
        if kind.name == backend.name:
            return kind
    names = ", ".join(quoted(kind.name) for kind in KINDS)
    raise ModelError(
        f"backend {quoted(backend.name)} is not supported, since the daemon runs no user code; "
        f"give an ONNX file, or name a built-in backend: {names}"
    )


def own_parameters(model: str, backend: BuiltInBackend) -> dict[str, str]:
    names = kind_of(backend).parameters
    for key in (each for each in backend.parameters if each not in names):
        if cause := misspelling(key, names):
            raise ModelError(cause)
        _log.warning("model %s: parameter %s is ignored", quoted(model), quoted(key))
    return {key: value for key, value in backend.parameters.items() if key in names}


def select_files(names: Collection[str], folder: Folder) -> Bundle:
    present = tuple(filter(folder.has, names))
    return Bundle(folder.root_of(present[0]) if present else Path(), settings=present)


def read_files(bundle: Bundle) -> dict[str, bytes]:
    return {name: read_settings(bundle.folder, name) for name in bundle.settings}
