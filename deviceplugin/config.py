"""The plugin's configuration, and reading it from a YAML file."""

import re
from collections import Counter
from collections.abc import Hashable
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from deviceplugin.resources import DEFAULT_PREFIX, MAX_CARDS, Mode, check_prefix
from npu.errors import InputError, quoted
from npu.hardware.faults.injection import HealthPolicy
from npu.text_files import read_text, shown_line

MAX_REPLICAS = 64  # With MAX_CARDS, this keeps a device list far below the kubelet's 4 MiB.

_Seconds = Annotated[float, Field(ge=0, lt=2**31, allow_inf_nan=False)]
_Threshold = Annotated[int, Field(ge=1, lt=2**31)]


class Placement(StrEnum):
    """The allocation policy: which of the free devices the plugin prefers."""

    PACK = auto()  # Best fit: on few cards, and on the fullest that will do.
    SPREAD = auto()  # On many cards, and on the emptiest.


class _Section(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", frozen=True, strict=True)


class CardGroup(_Section):
    count: int = Field(default=1, ge=0, le=MAX_CARDS)
    mode: Mode = Field(default=Mode.WHOLE, strict=False)
    replicas: int = Field(default=4, ge=1, le=MAX_REPLICAS)

    @field_validator("replicas")
    @classmethod
    def _only_if_shared(cls, replicas: int, fields: ValidationInfo) -> int:
        if fields.data.get("mode", Mode.SHARED) is not Mode.SHARED:
            raise ValueError("only a group with `mode: shared` has replicas")
        return replicas


class HealthSettings(_Section):
    hold_seconds: _Seconds = HealthPolicy.hold_s
    ecc_threshold: _Threshold = HealthPolicy.ecc_threshold
    quarantine_failures: _Threshold = HealthPolicy.quarantine_failures
    quarantine_window_seconds: _Seconds = HealthPolicy.quarantine_window_s

    def policy(self) -> HealthPolicy:
        return HealthPolicy(
            hold_s=self.hold_seconds,
            ecc_threshold=self.ecc_threshold,
            quarantine_failures=self.quarantine_failures,
            quarantine_window_s=self.quarantine_window_seconds,
        )


class Config(_Section):
    resource_prefix: Annotated[str, AfterValidator(check_prefix)] = DEFAULT_PREFIX
    placement: Placement = Field(default=Placement.PACK, strict=False)
    cards: list[CardGroup] = [CardGroup()]
    health: HealthSettings = HealthSettings()

    @field_validator("cards")
    @classmethod
    def _not_too_many(cls, groups: list[CardGroup]) -> list[CardGroup]:
        if (total := sum(group.count for group in groups)) > MAX_CARDS:
            raise ValueError(f"a node has at most {MAX_CARDS} cards, not {total}")
        return groups

    def group_of_each_card(self) -> list[CardGroup]:
        """Indexed by the card's number."""
        return [group for group in self.cards for _ in range(group.count)]


def load_config(path: Path) -> Config:
    document = _read_yaml(path)
    try:
        return Config.model_validate({} if document is None else document)
    except ValidationError as error:
        raise InputError(f"{path}: {'; '.join(map(_explain, error.errors()))}") from error


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key, times in keys.items():
            if times > 1:
                raise ValueError(f"{quoted(key)} is given twice")
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, in which 1e-07, as Helm writes it, is text, and 010 is eight.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), list("0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def _read_yaml(path: Path) -> object:
    text = read_text(path)
    try:
        return yaml.load(text, _Loader)
    except Exception as error:  # A value that does not suit its tag raises errors of every kind.
        reason = " ".join(str(error).split())
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            reason = f"{error.problem}; {shown_line(text, error.problem_mark.line + 1)}"
        if odd := re.search("[\t\xa0]", text):  # The parser may stumble only on a later line.
            line = text.count("\n", 0, odd.start()) + 1
            reason += f"; use plain spaces, not tabs or no-break spaces as on line {line}"
        raise InputError(f"{path} is not valid YAML: {reason}") from error


def _explain(error: ErrorDetails) -> str:
    """'cards[0].count: Input should be a valid integer, not the text "2"'."""
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    field = field.removeprefix(".") or "the top level"
    plainer = {"extra_forbidden": "no such field", "model_type": "expected a mapping of fields"}
    reason = plainer.get(error["type"], error["msg"].removeprefix("Value error, "))
    if isinstance(error["input"], str) and error["type"] not in ("extra_forbidden", "value_error"):
        reason += f", not the text {quoted(error['input'])}"
    return f"{field if field.isprintable() else quoted(field)}: {reason}"
