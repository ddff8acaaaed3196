"""Seeded changes to an input. Changing whole values reaches further than changing bytes does."""

import copy
import json
import math
import re

import msgspec

from tests.support.reports import AWKWARD_NAMES

_NUMBERS = [0, 1, -1, 2, 3, 16, 0.5, 1000, 65536, 2**31, 2**53, 2**63, 2**64 - 1, 1e308, 5e-324, math.inf, math.nan]
_VALUES = [None, True, False, "", "a", "\0", *AWKWARD_NAMES, [], [[]], [1], ["a"], [None], [{}], {}, {"a": {}}]
# json.dumps cannot write these, so their names stand in for them until it has run.
_RAW_JSON = {"<long>": "9" * 5000, "<deep>": "[" * 2000 + "]" * 2000}
_ONLY_JSON = [2**70, "\ud83d", *_RAW_JSON]
_WORDS = [
    *("0", "1", "-1", "NaN", "+Inf", "1e308", "1e-320", "9" * 30, "0.5", "None", "", "²", "٣", "\\n", "1e999"),
    *("null", "[]", "{}", "*a", "&a [*a]", "!!set", "!!int {}", "%00", "a" * 300),
]
_WORD = re.compile(r'((?<==")[^"\n]*(?=")|(?<=[ =:/])[-+.\w]+(?![\w{]))')


def mutate(data, chance):
    if chance.random() < 0.25:
        return _damage(data, chance)
    for change in (_alter_json, _alter_msgpack, _reword):
        try:
            return change(data, chance)
        except (ValueError, TypeError, OverflowError, RecursionError, IndexError, msgspec.MsgspecError):
            continue  # It is not of that kind, or has nothing to change.
    return _damage(data, chance)


def _damage(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        start = chance.randint(0, len(data))
        data[start : start + chance.choice([0, 1, 1, 8, len(data)])] = chance.randbytes(chance.choice([0, 1, 1, 4]))
    return bytes(data)


def _alter_json(data, chance):
    records = [json.loads(line) for line in data.splitlines()]
    _alter(records, chance, _VALUES + _ONLY_JSON)
    text = "\n".join(map(json.dumps, records))
    for name, raw in _RAW_JSON.items():
        text = text.replace(f'"{name}"', raw)
    return text.encode()


def _alter_msgpack(data, chance):
    _alter(holder := [msgspec.msgpack.decode(data)], chance, [*_VALUES, b"", b"\xff" * 8])
    return b"".join(map(msgspec.msgpack.encode, holder))


def _alter(tree, chance, values):
    """Replace, remove or add a few values. A new one is an odd one, or one from elsewhere in the tree."""
    for _ in range(chance.randint(1, 3)):
        places = list(_places(tree))
        (holder, key), (other, other_key) = chance.choice(places), chance.choice(places)
        value = copy.deepcopy(chance.choice([chance.choice(_NUMBERS), chance.choice(values), other[other_key]]))
        if (kind := chance.random()) < 0.7:
            holder[key] = value
        elif kind < 0.85:
            del holder[key]
        elif isinstance(holder, list):
            holder.insert(key, copy.deepcopy(chance.choice(holder)))
        else:
            holder[other_key if isinstance(other_key, str) else chance.choice(AWKWARD_NAMES)] = value


def _places(tree):
    """Only the start of a list of numbers counts, so that ids and tokens do not outnumber all else."""
    if isinstance(tree, list):
        keys = [at for at, item in enumerate(tree) if at < 2 or not isinstance(item, int)]
    else:
        keys = tree if isinstance(tree, dict) else ()
    for key in keys:
        yield tree, key
        yield from _places(tree[key])


def _reword(data, chance):
    """Other values and other values of labels, in a page, a URL or YAML. A line may also be dropped or repeated."""
    parts = _WORD.split(data.decode())
    for _ in range(chance.randint(1, min(1 + len(parts) // 8, 30))):
        parts[chance.choice(range(1, len(parts), 2))] = chance.choice([*_WORDS, *parts[1:20:2]])
    lines = "".join(parts).splitlines(keepends=True)
    at = chance.randrange(len(lines))
    lines[at : at + 1] *= chance.choice([0, 1, 1, 2])
    return "".join(lines).encode()
