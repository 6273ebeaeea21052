"""The plugin's configuration, and reading it from a YAML file."""

import re
from collections import Counter
from collections.abc import Hashable
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta, Struct

from deviceplugin.resources import DEFAULT_PREFIX, MAX_CARDS, Mode, check_prefix
from npu.errors import InputError, quoted
from npu.hardware.faults.injection import HealthPolicy
from npu.text_files import read_text, shown_line

MAX_REPLICAS = 64  # With MAX_CARDS, this keeps a device list far below the kubelet's 4 MiB.
DEFAULT_REPLICAS = 4

_Seconds = Annotated[float, Meta(ge=0, lt=2**31)]
_CardCount = Annotated[int, Meta(ge=0, le=MAX_CARDS)]
_Threshold = Annotated[int, Meta(ge=1, lt=2**31)]


class Placement(StrEnum):
    """The allocation policy: which of the free devices the plugin prefers."""

    PACK = auto()  # Best fit: on few cards, and on the fullest that will do.
    SPREAD = auto()  # On many cards, and on the emptiest.


class CardGroup(Struct, forbid_unknown_fields=True, frozen=True):
    count: _CardCount = 1
    mode: Mode = Mode.WHOLE
    replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] | None = None

    def __post_init__(self) -> None:
        if self.replicas and self.mode is not Mode.SHARED:
            raise ValueError("only a group with `mode: shared` has replicas")


class HealthSettings(Struct, rename="camel", forbid_unknown_fields=True, frozen=True):
    hold_seconds: _Seconds = HealthPolicy.hold_s
    ecc_threshold: _Threshold = HealthPolicy.ecc_threshold
    quarantine_failures: _Threshold = HealthPolicy.quarantine_failures
    quarantine_window_seconds: _Seconds = HealthPolicy.quarantine_window_s
    evict_after_seconds: _Seconds = 300  # As long as a pod tolerates an unreachable node. 0: never.

    def policy(self) -> HealthPolicy:
        return HealthPolicy(
            hold_s=self.hold_seconds,
            ecc_threshold=self.ecc_threshold,
            quarantine_failures=self.quarantine_failures,
            quarantine_window_s=self.quarantine_window_seconds,
        )


class DraSettings(Struct, rename="camel", forbid_unknown_fields=True, frozen=True):
    split_cards: _CardCount | None = None  # None is half of those that are not reserved.
    reserved_cards: _CardCount = 0
    daemon_set: Annotated[str, Meta(pattern=r"^[-a-z0-9]+/[-.a-z0-9]+\Z")] | None = None


class Config(Struct, rename="camel", forbid_unknown_fields=True, frozen=True):
    resource_prefix: str = DEFAULT_PREFIX
    placement: Placement = Placement.PACK
    cards: tuple[CardGroup, ...] = (CardGroup(),)
    health: HealthSettings = HealthSettings()
    dra: DraSettings | None = None

    def __post_init__(self) -> None:
        try:
            check_prefix(self.resource_prefix, for_dra=self.uses_dra)
        except ValueError as error:
            raise ValueError(f"resourcePrefix: {error}") from None
        if (total := sum(group.count for group in self.cards)) > MAX_CARDS:
            raise ValueError(f"cards: a node has at most {MAX_CARDS} cards, not {total}")

    @property
    def uses_dra(self) -> bool:
        """Even with no card of its own, the driver may have earlier claims to unprepare."""
        return self.dra is not None or any(group.mode is Mode.DRA for group in self.cards)

    def group_of_each_card(self) -> list[CardGroup]:
        """Indexed by the card's number."""
        return [group for group in self.cards for _ in range(group.count)]


def load_config(path: Path) -> Config:
    text = read_text(path)
    try:
        document = yaml.load(text, _Loader)
        return msgspec.convert({} if document is None else document, Config)
    except msgspec.ValidationError as error:
        problem = f"{path}: {str(error) if str(error).isprintable() else quoted(str(error))}"
        for field, choices in (("placement", Placement), ("mode", Mode)):
            if problem.endswith(f".{field}`"):
                problem += f"; expected {' or '.join(choices)}"
    except Exception as error:  # A value that does not suit its tag raises errors of every kind.
        reason = " ".join(str(error).split())
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            reason = f"{error.problem}; {shown_line(text, error.problem_mark.line + 1)}"
        problem = f"{path} is not valid YAML: {reason}"
    if odd := re.search("[\t\xa0]", text):  # The parser may stumble only on a later line.
        line = text.count("\n", 0, odd.start()) + 1
        problem += f"; use plain spaces, not tabs or no-break spaces as on line {line}"
    raise InputError(problem)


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
