"""Triton's `checksum` repository agent: the digests that a model's files must have to be loaded."""

import hashlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path

from npu.errors import ModelError, quoted
from serving.repository.config_file import ConfigFile
from serving.repository.settling import Snapshot

_FIELD = "model_repository_agents"


def named_files(file: ConfigFile) -> list[str]:
    return [name for name, _ in _expected_digests(file)]


def verify(file: ConfigFile, path_of: Callable[[str], Path]) -> None:
    for name, expected in _expected_digests(file):
        try:
            path = path_of(name)
        except ModelError as error:
            raise type(error)(file.located(f"checksum: {error}", _FIELD, name)) from error
        if (actual := _md5(path, Snapshot.of([path]))) != expected.lower():
            cause = (
                f"checksum: expected {quoted(name)} to have the MD5 {quoted(expected)}, got "
                f"{quoted(actual)}; copy the file again, or correct the checksum"
            )
            raise file.error(cause, _FIELD, name)


def _expected_digests(file: ConfigFile) -> Iterator[tuple[str, str]]:
    for agent in file.fields.model_repository_agents.agents:
        if agent.name != "checksum":
            cause = (
                f'the repository agent {quoted(agent.name)} is not supported, only "checksum"; '
                "put the files that it would make in the repository, and remove it"
            )
            raise file.error(cause, _FIELD, agent.name)
        for key, digest in sorted(agent.parameters.items()):
            algorithm, _, name = key.partition(":")
            if algorithm.lower() != "md5" or not name:
                cause = f'checksum: expected a key such as "MD5:1/model.onnx", got {quoted(key)}'
                raise file.error(cause, _FIELD, key)
            yield name, digest


@lru_cache(maxsize=4096)
def _md5(path: Path, _status: Snapshot) -> str:
    """Cached until the file's status changes, since every poll reads the configuration again."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False)).hexdigest()
