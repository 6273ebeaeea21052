"""The files beside an ONNX model that say what task it does: its tokeniser, or a preprocessor's.

A fault in them never stops the model from loading, since its tensors need none of them.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import islice

import msgspec

from npu.errors import ModelError, quoted
from npu.hardware.spec import MIB, format_size
from npu.sources.bundle import Bundle, Folder
from npu.sources.local.bundle_files import open_member, read_settings, settings_in
from npu.sources.local.paths import is_downward

TOKENISER, PREPROCESSOR, MODULES = "tokenizer.json", "preprocessor_config.json", "modules.json"
MAX_MODULES = 16
MAX_TASK_FILES_BYTES = 128 * MIB

_TEXT_SETTINGS = (TOKENISER, "tokenizer_config.json", MODULES)
SENTENCE_CONFIG = "config_sentence_transformers.json"
# The settings of a Transformer module are in the first of these that it has.
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{each}_config.json"
    for each in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_MODULE_WEIGHTS = "model.safetensors"
# In place of files that could not be read, a model keeps the reason under this name.
_PROBLEM = "unreadable"


class Module(msgspec.Struct):
    """An entry of sentence-transformers' modules.json. `path` is the folder of its files."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Such as "Pooling". That of another package's class is its whole name."""
        is_own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_own else self.type

    @property
    def config_name(self) -> str:
        return f"{self.path}/config.json"

    @property
    def weights_name(self) -> str:
        return f"{self.path}/{_MODULE_WEIGHTS}"


def parse_modules(data: bytes) -> list[Module]:
    try:
        modules = msgspec.json.decode(data, type=list[Module])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ModelError(f"cannot read {MODULES}: {error}") from None
    if len(modules) > MAX_MODULES:
        raise ModelError(f"{MODULES}: at most {MAX_MODULES} modules, got {len(modules)}")
    for each in modules:
        if each.path and not (is_downward(each.path) and each.path.isprintable()):
            raise ModelError(f"{MODULES}: {quoted(each.path)} is outside its folder")
    return modules


def select_task_files(folder: Folder) -> tuple[str, ...]:
    """None, unless it has a tokeniser or a preprocessor's settings."""
    names = [PREPROCESSOR] if folder.has(PREPROCESSOR) else []
    if folder.has(TOKENISER):
        names += filter(folder.has, (*_TEXT_SETTINGS, SENTENCE_CONFIG))
        candidates = TRANSFORMER_CONFIGS if MODULES in names else TRANSFORMER_CONFIGS[:1]
        names += islice(filter(folder.has, candidates), 1)
    if MODULES in names:
        names += filter(folder.has, _module_files(folder))
    return (*names, "config.json") if names and folder.has("config.json") else tuple(names)


def _module_files(folder: Folder) -> Iterator[str]:
    for module in parse_modules(read_settings(folder.root_of(MODULES), MODULES)):
        if module.path and module.kind in ("Pooling", "Dense"):
            yield module.config_name
            if module.kind == "Dense":
                yield module.weights_name


def read_task_files(bundle: Bundle, digests: dict[str, str] | None = None) -> dict[str, bytes]:
    """For `CompiledModel.files`. `digests` gets the SHA-256 of each file that is read."""
    try:
        if bundle.problem:
            raise ModelError(bundle.problem)
        return dict(_contents(bundle, digests))
    except ModelError as error:
        return without_task_files(str(error))


def _contents(bundle: Bundle, digests: dict[str, str] | None) -> Iterator[tuple[str, bytes]]:
    total_bytes = 0
    for name in bundle.settings:
        with closing(open_member(bundle.folder, name)) as file:
            if (total_bytes := total_bytes + file.size_bytes) > MAX_TASK_FILES_BYTES:
                limit = format_size(MAX_TASK_FILES_BYTES)
                raise ModelError(f"its tokeniser and settings are over the limit of {limit}")
            if digests is not None:
                digests[name] = file.sha256()
            if name.endswith(_MODULE_WEIGHTS):
                yield name, file.read(0, file.size_bytes).tobytes()
            else:
                yield name, settings_in(file, name)


def without_task_files(problem: str) -> dict[str, bytes]:
    """What a model keeps in their place."""
    return {_PROBLEM: problem.encode(errors="replace")}


def problem_of(files: Mapping[str, bytes]) -> str:
    """Why a model has none of its files, if they could not be read."""
    return files.get(_PROBLEM, b"").decode(errors="replace")
