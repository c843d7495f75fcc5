"""Reaching the broker, and starting it if it is not running."""

import fcntl
import json
import os
import socket
import sys
import time

from sayso_adapters.relay import RelayError, socket_path

_START_SECONDS = 90.0


def attach(config: str, hello: dict[str, object], *, start: bool) -> socket.socket | None:
    """A socket on which the broker has accepted our greeting. Without `start`, None if no broker runs."""
    path = socket_path(config)
    if (attached := _greet(path, hello)) or not start:
        return attached
    # Relays take turns by a lock on the config itself, so that ten at once start one broker and leave no file behind.
    try:
        turn = open(config, "rb")  # noqa: SIM115
    except OSError as error:
        raise RelayError(f"{config}: cannot be read: {error.strerror}") from None
    with turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        deadline = time.monotonic() + _START_SECONDS
        while not (attached := _greet(path, hello)):
            if time.monotonic() > deadline:
                raise RelayError("the broker does not answer; see `sayso status`")
            _start(config)
        return attached


def _greet(path: str, hello: dict[str, object]) -> socket.socket | None:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(_START_SECONDS)
        sock.connect(path)
        sock.sendall(json.dumps(hello).encode() + b"\n")
        with sock.makefile("rb", buffering=0) as lines:  # Unbuffered, so that nothing after the line is taken.
            answer = json.loads(lines.readline())
    except (OSError, ValueError):
        answer = {}
    if "version" not in answer:
        sock.close()
        if "error" in answer:
            raise RelayError(answer["error"])
        return None
    for notice in answer.get("notices", ()):
        print(notice, file=sys.stderr)
    sock.settimeout(None)
    return sock


def _start(config: str) -> None:
    """Run a broker until it says that it is ready, or that another has the state folder."""
    import subprocess

    command = [sys.executable, "-P", "-m", "sayso_adapters", "serve", "--background", "--config", config]
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        command, cwd=os.path.dirname(config), stdin=quiet, stdout=quiet, stderr=subprocess.PIPE, start_new_session=True
    )
    _, said = process.communicate()  # It leaves a copy of itself running, and hands its output to a file.
    lines = [line for line in said.decode(errors="replace").splitlines() if not line.startswith(("config: ", "log: "))]
    if not any(line.startswith(("ready: ", "another broker")) for line in lines):
        raise RelayError("\n".join(["the broker would not start:", *lines]))
