"""Cutting a byte stream into messages: lines for stdio, events for HTTP. Bytes in, messages out, no I/O."""

from collections.abc import Iterator

from msgspec import Struct

_EDGE = 256


class Oversize(Struct, frozen=True):
    """A message past the limit. Only its two ends are kept, to tell which call it answered."""

    edges: bytes


class Lines:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._parts: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> Iterator[bytes | Oversize]:
        start = 0
        while (end := data.find(b"\n", start)) >= 0:
            line, size = data[start:end], self._size + end - start
            start = end + 1
            if self._parts:
                line = b"".join([*self._parts, line])
                self._parts, self._size = [], 0
            yield line if size <= self._limit else Oversize(line[:_EDGE] + line[-_EDGE:])
        if start < len(data):
            self._parts.append(data[start:])
            self._size += len(data) - start
            if self._size > self._limit:
                kept = b"".join(self._parts)
                self._parts = [kept[:_EDGE], kept[_EDGE:][-_EDGE:]]


class Event(Struct, frozen=True):
    name: bytes
    data: bytes


class Events:
    """Server-sent events. `last_id` and `retry` are what a reconnection needs."""

    def __init__(self, limit: int) -> None:
        self.last_id: str | None = None
        self.retry = 1.0
        self._limit = limit
        self.restart()

    def restart(self) -> None:
        """Forget the unfinished event of a stream that broke."""
        self._lines = Lines(self._limit + len(b"data: "))
        self._name, self._id, self._size = b"", self.last_id, 0
        self._data: list[bytes] = []
        self._after_return = False

    def feed(self, data: bytes) -> Iterator[Event | Oversize]:
        if self._after_return and data:
            data, self._after_return = data.removeprefix(b"\n"), False
        if b"\r" in data:
            self._after_return = data.endswith(b"\r")
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        for line in self._lines.feed(data):
            if isinstance(line, Oversize):
                self._data, self._size = [line.edges], self._limit + 1
            elif line:
                self._field(line)
            else:
                name, text, size = self._name or b"message", b"\n".join(self._data), self._size
                self.last_id, self._name, self._data, self._size = self._id, b"", [], 0
                if size > self._limit:
                    yield Oversize(text[: 2 * _EDGE])
                elif text:
                    yield Event(name, text)

    def _field(self, line: bytes) -> None:
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data" and self._size <= self._limit:
            self._size += len(value) + bool(self._data)
            self._data.append(value)
        elif name == b"event":
            self._name = value
        elif name == b"id" and b"\0" not in value:
            self._id = value.decode(errors="replace")
        elif name == b"retry" and value.isdigit() and len(value) < 10:
            self.retry = int(value) / 1000
