"""A server as a child process, one message a line."""

import asyncio
import os
import re
import signal
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from sayso.config.locate import beside
from sayso.config.settings import ServerSettings
from sayso_adapters.mcp.framing import Lines
from sayso_adapters.mcp.upstream.children import Children
from sayso_adapters.mcp.upstream.transport import Lost, NotSent, Receiver
from sayso_adapters.mcp.wire import one_line

_LAST_WORDS_SECONDS = 0.2
_ERROR_LINE_BYTES = 2000
_SCRIPTS = (".py", ".pyz", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh", ".rb", ".pl", ".php", ".go", ".jar", ".dll")
_TELLING = re.compile(r"^(?!raise |throw |at |File ).*(error|cause|fail)", re.IGNORECASE)


class Stdio(asyncio.SubprocessProtocol):
    attributes: Mapping[str, str | int] = {"network.transport": "pipe"}
    stateful = True

    def __init__(self, settings: ServerSettings, config: Path, cwd: str | None, children: Children, limit: int) -> None:
        assert settings.command
        command = str(beside(config, settings.command)) if os.sep in settings.command else settings.command
        # In a client's folder, a script's relative name would run that project's file of the same name.
        scripts = [arg for arg in settings.args if cwd and arg.endswith(_SCRIPTS)]
        files = {arg: config.parent / arg for arg in scripts if os.path.isfile(config.parent / arg)}
        self._argv, self._env = [command, *(str(files.get(arg, arg)) for arg in settings.args)], settings.env
        self._cwd = Path(cwd) if cwd else beside(config, settings.cwd or ".")
        self._children, self._limit = children, limit
        self._output, self._errors = Lines(limit), Lines(_ERROR_LINE_BYTES)
        self._last_errors: deque[bytes] = deque(maxlen=20)
        self._process: asyncio.SubprocessTransport | None = None
        self._exited = asyncio.Event()
        self._open_pipes = {1, 2}

    async def open(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._process = await self._children.start(lambda: self, self._argv, self._env, self._cwd)
        self._stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))

    def send(self, data: bytes, id: int | None, headers: Mapping[str, str]) -> None:
        if self._stdin.is_closing():
            if id == 1:  # It died as it started. The greeting waits to hear why.
                return
            raise NotSent("it has exited", self._last_words())
        if self._stdin.get_write_buffer_size() > 2 * self._limit:
            raise NotSent("it has stopped reading its input")
        self._stdin.write(one_line(data) + b"\n")

    def listen(self, headers: Mapping[str, str]) -> None:
        pass

    def abandon(self, id: int) -> bool:
        return False

    async def close(self) -> None:
        if self._process:
            await self._children.end(self._process, self._exited)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 1:
            for line in self._output.feed(data):
                self._receiver.received(line)
        else:
            self._note_errors(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._open_pipes.discard(fd)
        self.pipe_data_received(fd, b"\n")
        if fd != 2 or self._exited.is_set():
            self._wind_down()

    def process_exited(self) -> None:
        self._exited.set()
        self._wind_down()

    def _note_errors(self, data: bytes) -> None:
        # Whole lines only: one that was cut could show part of a credential, which masking would not know.
        if len(data) > 2 * _ERROR_LINE_BYTES and (cut := data.find(b"\n", len(data) - 2 * _ERROR_LINE_BYTES)) >= 0:
            self._errors, data = Lines(_ERROR_LINE_BYTES), data[cut + 1 :]
        self._last_errors.extend(line for line in self._errors.feed(data) if isinstance(line, bytes) and line.strip())

    def _wind_down(self) -> None:
        """Its last answer and its last words may still be in the pipes, which its own children can hold open."""
        finished = self._exited.is_set() and not self._open_pipes
        asyncio.get_running_loop().call_later(0 if finished else _LAST_WORDS_SECONDS, self._report)

    def _report(self) -> None:
        status = self._process.get_returncode() if self._process else None
        if status is None:
            how = "it closed its end of the connection"
        elif status < 0:
            how = f"it was ended by a signal ({signal.strsignal(-status)})"
        else:
            how = f"it exited with status {status}"
        self._receiver.ended(Lost(how, self._last_words()))

    def _last_words(self) -> str:
        lines = [line.decode(errors="replace").strip() for line in self._last_errors]
        return "; ".join([line for line in lines if _TELLING.search(line)][-3:] or lines[-1:])
