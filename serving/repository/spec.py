"""The desired state of one model. While its spec stays equal, a model is not reloaded."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from npu.sources.policy import UNRESTRICTED, SourcePolicy
from serving.core.config import ModelConfig
from serving.repository.settling import Snapshot


@dataclass(frozen=True)
class Source:
    """A file, a folder, or an hf://, https:// or s3:// address.

    A repository's files have a `stamp`, which changes when they do. One that `needs_settings` does
    not load without its task's files because its source went down, as other nodes would have them.
    """

    location: str
    sha256: str | None = None
    stamp: str = ""
    policy: SourcePolicy = UNRESTRICTED
    needs_settings: bool = False


@dataclass(frozen=True)
class ModelSpec:
    """`versions` has only those to be served. `warnings` are for the log, once for each load.

    `written` is its config.pbtxt in JSON's form, with no secret, for callers to read. A change to
    it alone recompiles nothing.

    `snapshot` has the settled files that it was read from. They must not change while it loads.

    With `may_fall_back`, a remote source that is down is replaced by the cache's last copy of it.
    """

    name: str
    versions: Mapping[int, Source]
    config: ModelConfig = field(default_factory=ModelConfig)
    warnings: tuple[str, ...] = field(default=(), compare=False)
    snapshot: Snapshot = field(default=Snapshot(), compare=False)
    written: Mapping[str, Any] = field(default_factory=dict)
    may_fall_back: bool = field(default=False, compare=False)


def with_members(names: Iterable[str], spec_of: Callable[[str], ModelSpec | None]) -> set[str]:
    """These models and, at any depth, the members of those that are ensembles."""
    found, unread = set(), list(names)
    while unread:
        if (name := unread.pop()) not in found:
            found.add(name)
            unread += spec.config.members if (spec := spec_of(name)) else ()
    return found
