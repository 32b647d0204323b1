"""Messages between the two sides: a few runs of bytes, each after its length."""

import dataclasses
import struct
import types
import typing
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

GREETING = b"\nikun is ready\n"  # a login script may print before it
HEARTBEAT_SECONDS, SILENCE_SECONDS = 5, 45  # the far side ends when it has heard nothing for so long

_HEADER = struct.Struct("<4sI")
_MARK = b"IKUN"
_MOST_PARTS = 1 << 20
_JOINED_BYTES = 1 << 16  # a message up to this size goes in one write, and so in one packet


class Malformed(Exception):
    """What arrived is not what was asked for."""


class Reply(NamedTuple):
    """What a function on the far side gives if it has `arrays` of bytes to send besides its value."""

    value: Any
    arrays: list[Any]


class Channel:
    """Over unbuffered files, so that a large array is never copied and a fork's child has nothing to flush."""

    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self.reads = 0  # grows whenever anything arrives

    def send(self, parts: Sequence[Any]) -> None:
        """Each part is a flat buffer of bytes. A message with none is a heartbeat."""
        sizes = [len(part) for part in parts]
        pieces = [_HEADER.pack(_MARK, len(parts)) + struct.pack(f"<{len(parts)}Q", *sizes), *parts]
        for piece in [b"".join(pieces)] if sum(sizes) <= _JOINED_BYTES else pieces:
            self.write(piece)

    def write(self, data: Any) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._outgoing.write(rest) :]

    def receive(self) -> list[Any]:
        """The parts, as aligned and writable arrays of bytes. Raises EOFError."""
        mark, count = _HEADER.unpack(self._fill(bytearray(_HEADER.size)))
        if mark != _MARK or count > _MOST_PARTS:
            raise Malformed("it is not one of our messages")
        sizes = struct.unpack(f"<{count}Q", self._fill(bytearray(8 * count)))
        try:
            parts = [np.empty(size, np.uint8) for size in sizes]
        except (MemoryError, ValueError):
            raise Malformed(f"there is no room here for its {sum(sizes):,} bytes") from None
        return [self._fill(part) for part in parts]

    def _fill(self, buffer: Any) -> Any:
        rest = memoryview(buffer)
        while rest:
            count = self._incoming.readinto(rest)  # type: ignore[attr-defined]
            if not count:
                raise EOFError
            rest, self.reads = rest[count:], self.reads + 1
        return buffer


def typed(value: Any, kind: Any) -> Any:
    """What JSON gave, as the type `kind`: plain data, or a dataclass of that. Raises Malformed."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if kind is float and type(value) is int and abs(value) < 1 << 63:
        return float(value)
    if kind in (bool, int, float, str, types.NoneType):
        if type(value) is kind:
            return value
    elif origin in (types.UnionType, typing.Union):
        return value if type(value) in inner else typed(value, inner[0])
    elif origin is dict:
        if type(value) is dict:
            return {key: typed(item, inner[1]) for key, item in value.items()}
    elif type(value) is list:
        if origin is list:
            return [typed(item, inner[0]) for item in value]
        fields = inner if origin is tuple else typing.get_type_hints(kind).values()
        if len(fields) == len(value):
            items = map(typed, value, fields)
            return tuple(items) if origin is tuple else kind(*items)
    raise Malformed(f"{value!r:.60} is not of the type {getattr(kind, '__name__', kind)}")


def plain(value: Any) -> list[Any]:
    """A dataclass as JSON carries it."""
    return [getattr(value, field.name) for field in dataclasses.fields(value)]
