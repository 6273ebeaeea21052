"""What a configuration chooses to serve: some of the version folders, or a remote source."""

from collections.abc import Collection, Iterable

from npu.errors import ModelError
from npu.sources.addresses import without_secrets
from npu.sources.resolve import is_remote
from serving.repository.arguments import checked_source
from serving.repository.config_file import ConfigFile
from serving.repository.spec import Source

_REDACTED = "?<redacted>"


def served(file: ConfigFile, available: Collection[int]) -> list[int]:
    policy, oldest_first = file.fields.version_policy, sorted(available)
    match policy.WhichOneof("policy_choice"):
        case "all":
            return oldest_first
        case "latest":
            count = policy.latest.num_versions
            chosen = oldest_first[-count:] if count else []
        case "specific":
            chosen = [each for each in oldest_first if each in policy.specific.versions]
        case _:
            return oldest_first[-1:]
    if not chosen:
        cause = f"version_policy chooses no version of {oldest_first}"
        raise file.error(cause, "version_policy")
    return chosen


def warnings(file: ConfigFile, chosen: Collection[int]) -> list[str]:
    return [
        file.located(f"version_policy names version {each}, which is missing", "version_policy")
        for each in sorted(set(file.fields.version_policy.specific.versions) - set(chosen))
    ]


def remote_source(file: ConfigFile) -> Source | None:
    """The model that stands in for version folders, if the parameters name one."""
    location, sha256 = file.parameter("source"), file.parameter("sha256")
    if location is None:
        if sha256 is not None:
            raise file.error('parameter "sha256" needs a "source"', "parameters", "sha256")
        return None
    if not is_remote(location):
        cause = 'parameter "source": expected an hf://, https:// or s3:// address'
        raise file.error(cause, "parameters", "source")
    try:
        return checked_source(location, sha256)
    except ModelError as error:
        raise file.error(str(error), "parameters", "sha256") from error


def redacted(source: str) -> str:
    """A source as callers see it. The mark tells it from one that a caller stripped on purpose."""
    public = without_secrets(source)
    return source if public == source else public + _REDACTED


def restore_source(file: ConfigFile, known_sources: Iterable[str]) -> None:
    """Undo `redacted` in a configuration that is loaded back, if its address is unchanged."""
    shown = file.parameter("source") or ""
    if not shown.endswith(_REDACTED):
        return
    for source in known_sources:
        if source != shown == redacted(source):
            file.fields.parameters["source"].string_value = source
            return
    cause = 'parameter "source" is redacted, and is not the model\'s own; give the whole address'
    raise file.error(cause, "parameters", "source")
