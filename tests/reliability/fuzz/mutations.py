"""Changes to an input that keep its syntax, so that most reach the logic behind the syntax.

They are a pure function of the random numbers. JSON and protobuf are told by their looks, at any
depth, so a document inside a string of a message is changed as a document too.
"""

import json
import re
from collections.abc import Callable, Sequence
from random import Random

NUMBERS = [0, 1, 2, 3, 7, 8, 16, 17, 255, 256, 1000, 65535, 65536, 99999, 2**19, -1, -2, -(2**31)]
NUMBERS += [2**bits - less for bits in (31, 32, 40, 43, 62, 63, 64) for less in (0, 1)]
NUMBERS += [-(2**63), 10**30]
NESTED = [b"[" * 2000, b"[" * 1200 + b"]" * 1200, b"[" * 600 + b"]" * 600]
NESTED += [b'{"a":' * 1200 + b"1" + b"}" * 1200]
VALUES = [b"null", b"true", b"false", b'""', b'"x"', b"[]", b"[[]]", b"[1]", b'["x"]', b"{}"]
VALUES += [b'{"x":1}', b"1.5", b"-0.0", b"1e999", b"NaN", b"-Infinity", b'"\\ud800"', b'"\\u0000"']
VALUES += [b"9" * 400, b"9" * 5000, b"[" + b"1," * 70 + b"1]", *NESTED[1:]]
WORDS = [bytes([byte]) for byte in b"\0\t\n\r \"#%&'*,-./:;=?@[\\]^{}~\x7f\x80\xff"]
WORDS += [b"..", b"../", b"//", b"://", b"%00", b"%2F", b"%ff", b"\r\n", b"[::1]", b"::", b"/.git/"]
WORDS += [word.encode() for word in ("\ufeff", "\u00b2", "\u0663", "\u2100", "\u2028", "\u0130")]
WORDS += [b"\xed\xa0\x80", b"nan", b"inf", b"1e999", b"9" * 5000, b"x" * 300, b"x" * 5000, *NESTED]
_DOUBLES = [bytes(6) + ending for ending in (b"\xf8\x7f", b"\xf0\x7f", b"\xf0\xff", b"\xf0\xbf")]
_DOUBLES += [b"\xff" * 6 + b"\xef\x7f", b"\1" + bytes(7)]
_MARK = "\0value\0"

Parts = list[bytes]


def mutate(
    parts: Parts,
    others: Sequence[Sequence[bytes]],
    random: Random,
    *,
    is_sequence: bool,
    guided: Callable[[bytes], bytes] | None = None,
) -> Parts:
    """`guided` is libFuzzer's own, which knows what the code has compared the input with."""
    parts, at, other = list(parts), random.randrange(len(parts)), random.choice(others)
    chance = random.random()
    if is_sequence and chance < 0.15:
        parts.insert(random.randint(0, len(parts)), random.choice([*parts, *other]))
    elif is_sequence and chance < 0.25 and parts[1:]:
        del parts[at]
    elif 0.25 <= chance < 0.28 and at < len(other):
        parts[at] = other[at]
    elif guided and chance > 0.8:
        parts[at] = guided(parts[at])
    else:
        parts[at] = _any(parts[at], random)
    return parts


def _any(data: bytes, random: Random) -> bytes:
    for kind in (_json, _protobuf) if random.random() < 0.9 else ():
        try:
            return kind(data, random)
        except (ValueError, IndexError, RecursionError):  # It is not of that kind.
            continue
    return _plain(data, random)


def _plain(data: bytes, random: Random) -> bytes:
    start = random.choice([0, len(data), *[random.randint(0, len(data))] * 6])
    end, is_binary = start + random.choice([0, 0, 1, 2, 8, len(data)]), b"\0" in data
    match random.randrange(7):
        case 0 | 1 | 2 if is_binary:
            width = random.choice([1, 2, 4, 8, 8, 8])
            start -= start % width
            old = int.from_bytes(data[start : start + width], "little")
            number = random.choice([old + 1, old - 1, random.choice(NUMBERS)]) % 256**width
            return data[:start] + number.to_bytes(width, "little") + data[start + width :]
        case 0 if numbers := list(re.finditer(rb"[0-9]+", data)):
            (start, end), new = random.choice(numbers).span(), b"%d" % random.choice(NUMBERS)
        case 1 if tokens := list(re.finditer(rb"[\w.-]+", data)):
            (start, end), new = random.choice(tokens).span(), random.choice([*WORDS, *VALUES])
        case 3:
            new = random.randbytes(min(end - start, 8))
        case 4:
            new = data[start:end] * random.choice([0, 2, 40])
        case _:
            new = random.choice(WORDS)
    return data[:start] + new + data[end:]


def _json(data: bytes, random: Random) -> bytes:
    if not data.startswith((b"{", b"[")):
        raise ValueError
    top = [json.loads(data)]
    places = [(top, 0)]
    for holder, key in places:
        if isinstance(value := holder[key], dict | list):
            places += [(value, k) for k in (value if type(value) is dict else range(len(value)))]
    (holder, key), chance = random.choice(places), random.random()
    value = holder[key]
    if chance < 0.1 and holder is not top:
        del holder[key]
    elif chance < 0.2 and isinstance(holder, dict):
        holder[_text(key, random)] = holder.pop(key) if chance < 0.15 else value
    elif chance < 0.2:
        holder.insert(key, value)
    elif chance < 0.6 and isinstance(value, str):
        holder[key] = _text(value, random)
    elif chance < 0.6 and isinstance(value, int):
        holder[key] = random.choice([value + 1, value - 1, *random.choices(NUMBERS, k=3)])
    else:
        holder[key] = _MARK
    return json.dumps(top[0]).encode().replace(json.dumps(_MARK).encode(), random.choice(VALUES))


def _text(text: str, random: Random) -> str:
    return _any(text.encode(errors="replace"), random).decode(errors="surrogateescape")


def _protobuf(data: bytes, random: Random) -> bytes:
    fields, at = [], 0
    while at < len(data):
        tag, at = _read_varint(data, at)
        if not 0 < tag >> 3 < 32 or tag & 7 not in (0, 1, 2):
            raise ValueError
        value, at = (8, at) if tag & 7 == 1 else _read_varint(data, at)
        if tag & 7:
            value, at = data[at : at + value], at + value
        fields.append((tag, value))
    if at != len(data) or not fields:
        raise ValueError
    sizes = [1 + (len(value) ** 0.5 if tag & 7 == 2 else 0) for tag, value in fields]
    (at,), chance = random.choices(range(len(fields)), sizes), random.random()
    chance += len(fields) == 1 and sizes[0] > 4  # It only wraps another.
    tag, value = fields[at]
    if chance < 0.1:
        fields[at : at + 1] = [fields[at]] * random.choice([0, 0, 2])
    elif chance < 0.25:
        kind = random.choice([0, 1, 2])
        value = random.choice([NUMBERS, _DOUBLES, [b"", b"x", b"\x08\x01"]][kind])
        fields.append((random.randint(1, 16) << 3 | kind, value))
    elif tag & 7 == 2:
        fields[at] = tag, _any(value, random)
    else:
        fields[at] = tag, random.choice(_DOUBLES if tag & 7 else [value + 1, *NUMBERS])
    return b"".join(_varint(tag) + _field(tag & 7, value) for tag, value in fields)


def _field(kind: int, value: int | bytes) -> bytes:
    return _varint(value) if kind == 0 else value if kind == 1 else _varint(len(value)) + value


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for count in range(10):
        number |= (data[at + count] & 127) << 7 * count
        if data[at + count] < 128:
            return number, at + count + 1
    raise ValueError


def _varint(number: int) -> bytes:
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
