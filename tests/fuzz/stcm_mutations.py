"""Seeded changes to a .stcm file: to its bytes, its sections, and the structure of their JSON."""

import copy
import hashlib
import json
import struct

from npu.isa.dtypes import DType
from npu.isa.encodings import CodeType
from npu.isa.functions import FUNCTIONS
from npu.isa.storage import stcm
from npu.isa.tile import Space
from tests.fuzz.grafts import grafted

# From docs/internals/stcm.md.
_LENGTHS_AT, _CHECKSUM_AT, _INDEX_AT = 12, 24, 56
_POWERS = [sign * 2**n for n in (8, 16, 20, 24, 31, 32, 40, 47, 62, 63, 64) for sign in (1, 1, -1)]
_NUMBERS = [*[-2, -1, 0, 0, 1, 1, 2, 3, 4, 31, 32, 33] * 3, *_POWERS, 2**63 - 1, 10**400]
_FORMULAS = ["{0} - 1", "{0} - 99", "2*{0}", "{0}*{0}", "floordiv(6, {0} - 2)", "min({0}, 1)"]
_FORMULAS += ["broadcast({0}, 7)", "max({0})", "-" * 3000 + "{0}", "{0}*" + "9" * 30, "{0}*0"]
_KINDS = [[*DType], [*Space], [*CodeType], [*FUNCTIONS, "select", "cast", "bitcast"]]
_ODD = [None, True, False, 0.5, "", "\ud800", "\x1b[2J", "a\nb.py:1", [], [[]], {}, [1] * 70, 0]


def mutated(sections, rng):
    """The bytes of a file with a right checksum."""
    sections = dict(sections)
    (programs,) = (name for name in sections if name.startswith("programs."))
    documents = ["graph", programs] if sections[programs] != b"[]" else ["graph"]
    documents += ["kernels"] * 2 * ("kernels" in sections)
    documents += [name for name in ("axes", "general.graph", "edge", "decoder") if name in sections]
    documents += [name for name in sections if name.endswith("config.json") and rng.random() < 0.3]
    aim = rng.choice([*documents * 8, *["graft"] * 6, "weights", "sections", "index", "bytes"])
    if aim in documents:
        sections[aim] = _edited(sections[aim], rng)
    elif aim == "graft":
        sections["graph"] = grafted(sections, rng)
    elif aim == "weights":
        sections[aim] = _spliced(sections[aim], rng)
    elif aim == "sections":
        sections[rng.choice([*sections])] = rng.choice([*sections.values(), b"", b"1", b"fp32"])
    if aim != programs and rng.random() < 0.8:  # Or the graph would seldom be lowered.
        del sections[programs]
    index, body = {}, b""
    for name, data in sections.items():
        index[name] = len(body), len(data)
        body += data + bytes(-len(data) % 64)
    text = json.dumps(index).encode()
    text = _edited(text, rng) if aim == "index" else text
    text += b" " * (-(_INDEX_AT + len(text)) % 64)
    lengths = (stcm.FORMAT_VERSION, len(text), _INDEX_AT + len(text) + len(body))
    data = stcm.MAGIC + struct.pack("<IIQ32x", *lengths) + text + body
    if aim == "bytes":
        data = data[:_LENGTHS_AT] + _spliced(data[_LENGTHS_AT:], rng)
    header, rest = data[:_CHECKSUM_AT], data[_INDEX_AT:]
    return header + hashlib.sha256(header + rest).digest() + rest


def _spliced(data, rng):
    start = rng.randrange(rng.choice([16, 256, len(data) + 1]))
    new = rng.choice([rng.randbytes(rng.randrange(9)), b"\xff" * 64, b"\x7f" * 8, b"[" * 5000])
    return data[:start] + new + data[start + rng.choice([len(new)] * 4 + [0, len(data)]) :]


def _edited(text, rng):
    document = json.loads(text)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if places := list(_places(document, ())):
            edit = rng.choice([_replace] * 5 + [_replace_everywhere, _borrow, _borrow, _resize])
            # Each kind of field gets its turn, however few of it there are.
            role = rng.choice([*dict.fromkeys(role for _, _, role in places)])
            holder, key, _ = rng.choice([*[x for x in places if x[2] == role], rng.choice(places)])
            edit(holder, key, places, rng)
    return json.dumps(document).encode()


def _places(value, role):
    """Each holder and key, with the last names on the way there."""
    for key in value if isinstance(value, dict) else range(len(value)):
        own = (*role[-2:], key if isinstance(key, str) else "")
        yield value, key, own
        # A program for another card is only ignored.
        if isinstance(value[key], dict | list) and key != "spec":
            yield from _places(value[key], own)


def _other(value, rng):
    if rng.random() < 0.08:
        return copy.deepcopy(rng.choice(_ODD))
    match value:
        case bool():
            return not value
        case int():
            near = [value + 1, value - 1, value * 2, value // 2, -value, value + 64]
            return rng.choice(rng.choice([near, _NUMBERS]))
        case str() if kinds := [each for each in _KINDS if value in each]:
            return rng.choice(kinds[0])
        case str():
            return rng.choice([rng.choice(_FORMULAS).format(value), rng.choice(_NUMBERS)])
        case list() if value:
            return rng.sample(value, len(value))
    return copy.deepcopy(rng.choice(_ODD + _NUMBERS))


def _replace(holder, key, places, rng):
    holder[key] = _other(holder[key], rng)


def _replace_everywhere(holder, key, places, rng):
    """So that types and lengths may still agree."""
    old, new = holder[key], _other(holder[key], rng)
    for other, name, role in places:
        if type(other[name]) is type(old) and other[name] == old and "inputs" not in role:
            other[name] = copy.deepcopy(new)


def _borrow(holder, key, places, rng):
    """A value from a like place: another operand, symbol, primitive or instruction."""
    role = next(role for other, name, role in places if other is holder and name == key)
    other, name, _ = rng.choice([each for each in places if each[2][-2:] == role[-2:]])
    holder[key] = copy.deepcopy(other[name])


def _resize(holder, key, places, rng):
    if isinstance(holder, list) and rng.random() < 0.5:
        holder.insert(key, copy.deepcopy(holder[key]))
    else:
        del holder[key]
