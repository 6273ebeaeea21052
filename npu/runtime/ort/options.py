"""Reads the arguments that ONNX Runtime's sessions are made with."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from npu.errors import InputError, quoted

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]]

# Libraries choose where to put their tensors by this name, and ours are in the host's memory.
PROVIDER = "CPUExecutionProvider"
# They tune ONNX Runtime's own optimiser and providers.
_IGNORED_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
# Entries that change a model's weights or its interface: the default of each, and a remedy.
_REJECTED_ENTRIES = {
    "session.model_external_initializers_file_folder_path": (
        "",
        "save the external data beside the model, and give the model by its path",
    ),
    "session.gqa_value_layout": ("BNSH", "feed the cache of values in the model's own layout"),
}
_CALLER = 3  # The stack level of whoever makes the session.


@dataclass(frozen=True)
class DefaultOptions:
    """The options of a session that was given none."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_profiling: bool = False
    optimized_model_filepath: str = ""


def check_session_options(options: Any) -> None:
    if not hasattr(options, "intra_op_num_threads"):
        raise InputError(
            "expected onnxruntime.SessionOptions or a precision after the model, "
            f"not {type(options).__name__}"
        )
    if path := getattr(options, "optimized_model_filepath", ""):
        raise InputError(
            f"sess_options asks to save an optimised model as {quoted(path)}, which only ONNX "
            "Runtime can write; clear optimized_model_filepath, or save with npu.compile"
        )
    for key, (default, remedy) in _REJECTED_ENTRIES.items():
        if _config_entry(options, key) not in (None, default):
            raise InputError(
                f"sess_options sets {quoted(key)}, which only ONNX Runtime can follow; {remedy}"
            )
    if getattr(options, "enable_profiling", False):
        warnings.warn("enable_profiling records nothing; use npu.profile", stacklevel=_CALLER)


def _config_entry(options: Any, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except (AttributeError, RuntimeError):  # The second is for a key that is not set.
        return None


def thread_count(options: Any) -> int | None:
    """None for the default, which ONNX Runtime spells as 0 or less."""
    count: int = options.intra_op_num_threads
    return count if count > 0 else None


def check_providers(providers: object, provider_options: object) -> None:
    """Any providers may be named, since the card runs the model in their place."""
    for name, value in (("providers", providers), ("provider_options", provider_options)):
        if not isinstance(value, Sequence | None):
            raise InputError(f"{name} must be a list, not {type(value).__name__}")


def warn_of_unknown(keywords: Collection[str]) -> None:
    """ONNX Runtime ignores any keyword, so libraries pass stray ones. But it may be a typo."""
    for name in keywords:
        if name not in _IGNORED_KEYWORDS:
            warnings.warn(f"the unknown argument {quoted(name)} is ignored", stacklevel=_CALLER)
