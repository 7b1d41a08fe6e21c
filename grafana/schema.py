"""Hold a dashboard's JSON against the types that Grafana generates from its schema.

The SDK's own readers take any value, so this walks the JSON along the classes' annotations.
"""

import enum
import functools
import importlib
import inspect
import json
import re
import typing
from collections.abc import Iterator
from typing import Any

from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models import dashboard, prometheus

# An annotation of the SDK, which is known only at run time.
Hint: typing.TypeAlias = Any

# Each is a place in a panel of the first row, and a value that does not belong there.
DAMAGE: list[tuple[str, object]] = [
    ("type", "stats"),
    ("titel", "Freshness"),
    ("Title", "Freshness"),
    ("gridPos.w", "4"),
    ("gridPos", {"x": 0, "y": 0}),
    ("options.colorMode", "rainbow"),
    ("options.reduceOptions.calcs", "last"),
    ("fieldConfig.defaults.unit", 1),
    ("fieldConfig.defaults.thresholds.mode", "relative"),
    ("targets", [{"refId": "A", "expr": "up", "instant": "yes"}]),
]


def faults(found: object) -> list[str]:
    return list(misfits(found, dashboard.Dashboard, "dashboard"))


def unnoticed_damage(text: str) -> list[str]:
    """Shows that the check can fail, by breaking a panel in one way after another."""

    def damaged(place: str, value: object) -> object:
        whole = json.loads(text)
        *outer, key = place.split(".")
        owner = whole["panels"][1]
        for name in outer:
            owner = owner[name]
        owner[key] = value
        return whole

    unnoticed = [damage for damage in DAMAGE if not faults(damaged(*damage))]
    return [f"the check lets {place} = {value!r} pass" for place, value in unnoticed]


def misfits(value: object, wanted: Hint, place: str) -> Iterator[str]:
    origin: object = typing.get_origin(wanted)
    arguments = typing.get_args(wanted)
    if origin is typing.Union:
        # The choice whose faults lie deepest is the one that was meant.
        choices = [list(misfits(value, choice, place)) for choice in arguments]
        if all(choices):
            yield from max(choices, key=lambda found: (depth(found), -len(found)))
    elif origin is list and isinstance(value, list):
        for index, element in enumerate(value):
            yield from misfits(element, arguments[0], f"{place}.{index}")
    elif origin is dict and isinstance(value, dict):
        for key, element in value.items():
            yield from misfits(element, arguments[1], f"{place}.{key}")
    elif wanted is Dataquery:
        yield from misfits(value, prometheus.Dataquery, place)
    elif hasattr(wanted, "from_json") and isinstance(value, dict):
        yield from object_misfits(value, wanted, place)
    elif not is_plain_fit(value, wanted):
        yield f"{place}: {value!r} is not {getattr(wanted, '__name__', wanted)}"


def depth(found: list[str]) -> int:
    return max(fault.split(":")[0].count(".") for fault in found)


def is_plain_fit(value: object, wanted: Hint) -> bool:
    origin: object = typing.get_origin(wanted)
    if origin is typing.Literal:
        return value in typing.get_args(wanted)
    if isinstance(wanted, enum.EnumMeta):
        return value in wanted.__members__.values()
    return wanted in (object, type(value)) or (wanted is float and type(value) is int)


def object_misfits(value: dict[str, Any], wanted: Hint, place: str) -> Iterator[str]:
    fields = fields_of(wanted)
    if wanted is dashboard.Panel:
        yield from plugin_misfits(value, place)
    for key, element in value.items():
        if key in fields:
            yield from misfits(element, fields[key], f"{place}.{key}")
        else:
            yield f"{place}: {wanted.__name__} has no {key}"
    for key, hint in fields.items():
        if key not in value and type(None) not in typing.get_args(hint):
            yield f"{place}: {wanted.__name__} needs {key}"


@functools.cache
def fields_of(wanted: Hint) -> dict[str, Hint]:
    """The type of each key. Only a class's writer tells which key an attribute has."""
    hints = typing.get_type_hints(wanted)
    pairs = re.findall(r'"([^"]+)"(?::|\] =) self\.(\w+)', inspect.getsource(wanted.to_json))
    return {key: hints[attribute] for key, attribute in pairs}


def plugin_misfits(panel: dict[str, Any], place: str) -> Iterator[str]:
    """Each type of panel has a schema of its own for these two parts."""
    try:
        plugin = importlib.import_module(f"grafana_foundation_sdk.models.{panel.get('type')}")
    except ModuleNotFoundError:
        yield f"{place}.type: Grafana has no panel {panel.get('type')!r}"
        return
    custom = panel.get("fieldConfig", {}).get("defaults", {}).get("custom")
    for name, part, kind in [
        ("options", panel.get("options"), "Options"),
        ("fieldConfig.defaults.custom", custom, "FieldConfig"),
    ]:
        if part is not None:
            yield from misfits(part, getattr(plugin, kind, type(None)), f"{place}.{name}")
