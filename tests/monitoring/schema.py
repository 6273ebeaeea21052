"""Checks JSON against the SDK's models, which Grafana generates from its schema.

Their `from_json` drops unknown keys and fills in missing ones, but takes any value. So a dashboard
must come back from them unchanged, and each value must then be of its field's declared type.
"""

import json
from enum import Enum
from functools import cache
from typing import Literal, Union, get_args, get_origin, get_type_hints

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.cog.runtime import panelcfg_config
from grafana_foundation_sdk.models.dashboard import Dashboard, DataTransformerConfig, Panel

_fields = cache(get_type_hints)


class SchemaError(Exception):
    pass


def check(document):
    register_default_plugins()
    model = Dashboard.from_json(document)
    for panel in model.panels:
        if raw := getattr(panel, "transformations", None):  # The SDK leaves these unread.
            panel.transformations = [DataTransformerConfig.from_json(each) for each in raw]
    _check_same(document, json.loads(json.dumps(model, cls=JSONEncoder)), "")
    _check_fields(model, "")


def _check_same(given, kept, where):
    if isinstance(given, dict) and isinstance(kept, dict):
        if keys := given.keys() ^ kept.keys():
            raise SchemaError(f"{where}: unknown or missing: {sorted(keys)}")
        for key in given:
            _check_same(given[key], kept[key], f"{where}.{key}")
    elif isinstance(given, list) and isinstance(kept, list):
        for index, pair in enumerate(zip(given, kept, strict=True)):
            _check_same(*pair, f"{where}[{index}]")
    elif given != kept:
        raise SchemaError(f"{where}: {given!r} was read as {kept!r}")


def _check_fields(value, where):
    if isinstance(value, list | dict):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            _check_fields(each, f"{where}[{key}]")
    elif hasattr(value, "to_json"):
        if isinstance(value, Panel) and not panelcfg_config(value.type_val):
            raise SchemaError(f"{where}: no panel is of type {value.type_val!r}")
        for name, kind in _fields(type(value)).items():
            field = getattr(value, name)
            if not _is_a(field, kind):
                raise SchemaError(f"{where}.{name}: {field!r} is no {kind}")
            _check_fields(field, f"{where}.{name}")


def _is_a(value, kind):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Union:
        return any(_is_a(value, each) for each in arguments)
    if origin is Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(_is_a(each, arguments[0]) for each in value)
    if origin is dict:
        return isinstance(value, dict) and all(_is_a(each, arguments[1]) for each in value.values())
    if issubclass(kind, Enum):
        return value in list(kind)
    return isinstance(value, int | float if kind is float else kind)
