"""The relay's command line and its loop."""

import os
import select
import socket
import sys
import time

from sayso import __version__
from sayso_adapters.relay import GOODBYE, NOTICE, RelayError
from sayso_adapters.relay.attach import attach
from sayso_adapters.relay.ledger import Ledger

_LOOK_SECONDS = 0.5  # How often a relay without a broker looks for one that someone else has started.
_LAST_ANSWERS_SECONDS = 60.0
_BACKLOG_BYTES = 1 << 20
_MAX_LINE_BYTES = 512 << 20


def fast_main(arguments: list[str]) -> None:
    """Run `sayso stdio` without importing click. Returns only if the arguments need its full parser."""
    options: dict[str, str] = {}
    while arguments:
        word, *arguments = arguments
        if word in ("--config", "--agent") and arguments:
            options[word[2:]], *arguments = arguments
        elif word.startswith("-") or "server" in options:
            return
        else:
            options["server"] = word
    if not (config := options.get("config") or os.environ.get("SAYSO_CONFIG")):
        return
    sys.exit(run(os.path.abspath(os.path.expanduser(config)), options.get("server"), options.get("agent")))


def run(config: str, server: str | None, agent: str | None) -> int:
    hello: dict[str, object] = {"version": __version__, "session": os.urandom(10).hex()}
    hello |= {"server": server, "agent": agent, "key": os.environ.get("SAYSO_KEY") or None}
    try:
        _Relay(config, hello | {"cwd": os.getcwd()}).run()
    except FileNotFoundError:
        print("the working folder no longer exists", file=sys.stderr)
        return 2
    except RelayError as error:
        print(error, file=sys.stderr)
        return 2
    except (BrokenPipeError, KeyboardInterrupt):
        pass
    return 0


class _Lines:
    def __init__(self) -> None:
        self._rest: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> list[bytes]:
        lines, start = [], 0
        while (end := data.find(b"\n", start)) >= 0:
            lines.append(b"".join([*self._rest, data[start:end]]))
            self._rest, self._size, start = [], 0, end + 1
        self._rest.append(data[start:])
        self._size += len(data) - start
        if self._size > _MAX_LINE_BYTES:
            raise RelayError("the client sent a line without an end")
        return [line for line in lines if line.strip()]


class _Relay:
    def __init__(self, config: str, hello: dict[str, object]) -> None:
        self._config, self._hello, self._ledger = config, hello, Ledger()
        self._broker: socket.socket | None = None
        self._outgoing = bytearray()
        self._attach(start=True)

    def run(self) -> None:
        """Relay until the client closes its end and has the answers that it is owed."""
        lines, deadline = _Lines(), None
        while deadline is None or (self._ledger.waiting and time.monotonic() < deadline):
            sources: list[int | socket.socket] = [self._broker] if self._broker else []
            sources += [0] * (deadline is None and len(self._outgoing) < _BACKLOG_BYTES)
            sinks = [self._broker] if self._broker and self._outgoing else []
            readable, _, _ = select.select(sources, sinks, [], _LOOK_SECONDS if deadline or not self._broker else None)
            # The broker first: a request must not go to one that has already gone.
            if self._broker in readable:
                self._receive()
            if 0 in readable:
                data = os.read(0, 1 << 18)
                deadline = None if data else time.monotonic() + _LAST_ANSWERS_SECONDS
                for line in lines.feed(data or b"\n"):
                    self._ledger.from_client(line)
                    self._outgoing += line + b"\n" if self._broker else b""
            if self._broker is None:
                self._reattach()
            self._flush()

    def _attach(self, *, start: bool) -> None:
        self._broker = attach(self._config, self._hello | {"replay": self._ledger.replay}, start=start)
        if self._broker:
            self._broker.setblocking(False)
            self._incoming, self._said_goodbye = _Lines(), False
            self._outgoing = bytearray(b"".join(line + b"\n" for line in self._ledger.unanswered()))

    def _reattach(self) -> None:
        """A broker that was stopped stays stopped until the client needs it."""
        try:
            self._attach(start=self._ledger.waiting)
        except RelayError as error:
            self._write(self._ledger.give_up(str(error)))

    def _receive(self) -> None:
        assert self._broker
        try:
            data = self._broker.recv(1 << 18)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        lines = self._incoming.feed(data)
        self._said_goodbye |= GOODBYE in lines
        for line in lines:
            if line.startswith(NOTICE):
                print(line.decode(), file=sys.stderr)
            elif line != GOODBYE and self._ledger.from_broker(line):
                self._write([line])
        if not data:
            self._broker.close()
            self._broker, self._outgoing = None, bytearray()
            self._write(self._ledger.broker_lost(clean=self._said_goodbye))

    def _flush(self) -> None:
        try:
            if self._broker and self._outgoing:
                del self._outgoing[: self._broker.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()  # Reading will tell how the broker went.

    def _write(self, lines: list[bytes]) -> None:
        sys.stdout.buffer.writelines(line + b"\n" for line in lines)
        sys.stdout.buffer.flush()
