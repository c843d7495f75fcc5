"""When a broker ends: on a signal, on an operator's word, for a newer version, or when it has been idle."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from sayso.broker import Broker
from sayso_adapters.relay import RelayError, socket_path

log = logging.getLogger("sayso")

_DRAIN_SECONDS, _YIELD_SECONDS = 5.0, 45.0


class Lifetime:
    """Only a `background` broker, which a relay started, leaves by itself."""

    def __init__(self, background: bool) -> None:
        self.over = asyncio.Event()
        self.patience = _DRAIN_SECONDS  # For the calls under way.
        self._background = background
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # As under nohup.
                asyncio.get_running_loop().add_signal_handler(number, self.over.set)

    def yields(self) -> bool:
        if self._background:
            log.info("making way for a newer version")
            self.patience = _YIELD_SECONDS
            self.over.set()
        return self._background

    async def leave_when_idle(self, broker: Broker, needed: Callable[[], bool]) -> None:
        since = time.monotonic()
        while True:
            await asyncio.sleep(min(broker.config.settings.bounds.broker_idle / 4, 5))
            if needed() or not self._background:
                since = time.monotonic()
            elif time.monotonic() - since > broker.config.settings.bounds.broker_idle:
                self.over.set()


class PrivateSocket:
    """The socket that relays attach to. The caller owns the state folder, so any socket there is a dead broker's."""

    def __init__(self, config: str, accept: Callable[[], asyncio.Protocol]) -> None:
        self._config, self._accept = config, accept
        self._server: asyncio.Server | None = None
        self._path = ""

    async def open(self) -> None:
        self.close()
        try:
            self._path = socket_path(self._config)
            self._server = await asyncio.get_running_loop().create_unix_server(self._accept, self._path, backlog=1024)
        except (RelayError, OSError) as error:
            log.warning("`sayso stdio` cannot attach: %s", error)

    async def keep(self) -> None:
        """Programs that clean /tmp take sockets too."""
        while True:
            await asyncio.sleep(2)
            if self._server and not os.path.exists(self._path):
                await self.open()

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
            with suppress(OSError):
                os.unlink(self._path)
