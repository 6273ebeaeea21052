"""Models that are named on the command line."""

import re

from npu.errors import ModelError, quoted
from npu.sources.addresses import without_secrets
from npu.sources.resolve import model_name
from serving.core.config import ModelConfig
from serving.core.options import ModelOptions
from serving.digits import MODEL_PATH
from serving.repository.spec import ModelSpec, Source

_BUILTIN = "builtin://digits"


def spec_of_argument(text: str, options: ModelOptions | None = None) -> ModelSpec:
    """`SOURCE` or `SOURCE#sha256=HEX`, served as version 1 with all else inferred."""
    location, pinned, sha256 = text.partition("#sha256=")
    source = checked_source(resolve_builtin(location), sha256 if pinned else None)
    config = ModelConfig(options=options or ModelOptions())
    return ModelSpec(model_name(source.location), {1: source}, config)


def resolve_builtin(location: str) -> str:
    """The file of a built-in model. Any other source stays as it is."""
    if location == _BUILTIN:
        return str(MODEL_PATH)
    if location.startswith("builtin://"):
        raise ModelError(f"{location}: the only built-in model is {_BUILTIN}")
    return location


def checked_source(location: str, sha256: str | None) -> Source:
    if sha256 is not None and not re.fullmatch("[0-9a-fA-F]{64}", sha256):
        raise ModelError(
            f"{without_secrets(location)}: expected a sha256 of 64 hexadecimal digits, "
            f"got {quoted(sha256)}"
        )
    return Source(location, sha256 and sha256.lower())
