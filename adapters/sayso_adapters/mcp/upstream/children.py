"""Starting servers' processes with little of our environment, and making sure that they end."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from sayso_adapters.mcp.upstream import reaper
from sayso_adapters.mcp.upstream.reaper import GRACE_SECONDS, signal_group
from sayso_adapters.mcp.upstream.transport import NotSent

INHERITED = (
    *("HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER", "LANG", "LC_ALL", "LC_CTYPE", "TMPDIR", "TZ"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"),
)


class Children:
    def __init__(self) -> None:
        self._reaper: subprocess.Popen[bytes] | None = None
        self._groups: set[int] = set()

    async def start(
        self, protocol: Callable[[], asyncio.SubprocessProtocol], argv: Sequence[str], env: Mapping[str, str], cwd: Path
    ) -> asyncio.SubprocessTransport:
        """Start a program as the leader of a process group of its own."""
        environment = {name: os.environ[name] for name in INHERITED if name in os.environ} | dict(env)
        # A server installed into Sayso's own environment is found even when that is not activated.
        path = os.pathsep.join([environment.get("PATH", os.defpath), sysconfig.get_path("scripts")])
        if not cwd.is_dir():
            raise NotSent(f"its folder {cwd} does not exist")
        if (program := shutil.which(argv[0], path=path)) is None:
            if os.path.exists(argv[0]) and os.sep in argv[0]:
                raise NotSent(f'the command "{argv[0]}" is not executable')
            hint = '; arguments go in "args"' if " " in argv[0] else ""
            raise NotSent(f'the command "{argv[0]}" was not found{hint}')
        try:
            self._tell_reaper("")
            process, _ = await asyncio.get_running_loop().subprocess_exec(
                protocol, program, *argv[1:], env=environment, cwd=cwd, start_new_session=True
            )
            self._groups.add(process.get_pid())
            self._tell_reaper(f"+{process.get_pid()}\n")
        except OSError as error:
            raise NotSent(f'the command "{argv[0]}" would not start: {error.strerror}') from None
        return process

    async def end(self, process: asyncio.SubprocessTransport, exited: asyncio.Event) -> None:
        """Close the input, then ask the whole group to go, then make it."""
        group = process.get_pid()
        if stdin := process.get_pipe_transport(0):
            stdin.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(exited.wait(), GRACE_SECONDS)
        signal_group(group, signal.SIGTERM)
        for _ in range(20):
            if not signal_group(group, 0):
                break
            await asyncio.sleep(GRACE_SECONDS / 20)
        else:
            signal_group(group, signal.SIGKILL)
        self._groups.discard(group)
        with suppress(OSError):
            self._tell_reaper(f"-{group}\n")
        with suppress(TimeoutError):
            await asyncio.wait_for(exited.wait(), GRACE_SECONDS)
        process.close()

    def close(self) -> None:
        if self._reaper and self._reaper.stdin:
            self._reaper.stdin.close()
            self._reaper.wait()

    def _tell_reaper(self, line: str) -> None:
        if self._reaper is None or self._reaper.poll() is not None:
            self._reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", reaper.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
            line = "".join(f"+{group}\n" for group in self._groups)
        assert self._reaper.stdin
        self._reaper.stdin.write(line.encode())
