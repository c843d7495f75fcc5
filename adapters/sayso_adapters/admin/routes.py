"""`/admin`: each action is one logged function of the broker."""

import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from sayso import __version__
from sayso.broker import Broker
from sayso.config.source import ConfigError
from sayso_adapters.http.access import require_operator
from sayso_adapters.http.messages import Rejected, Request, Response, json_response
from sayso_adapters.mcp.upstream.servers import Servers
from sayso_audit.store import StoreUnavailable

_OPERATOR = "operator"


class _Acceptance(msgspec.Struct, forbid_unknown_fields=True):
    tools: dict[str, str]  # The hash of the definition that the operator saw, by tool.


class _Release(msgspec.Struct, forbid_unknown_fields=True):
    operation: str
    force: bool = False


class Admin:
    def __init__(self, broker: Broker, servers: Servers, stop: Callable[[], None]) -> None:
        self._broker, self._servers, self._stop_broker = broker, servers, stop
        self._actions: Mapping[tuple[str, str], Callable[[Request], Awaitable[Any]]] = {
            ("GET", ""): self._status,
            ("GET", "status"): self._status,
            ("POST", "reload"): self._reload,
            ("POST", "tools/accept"): self._accept,
            ("POST", "contracts/release"): self._release,
            ("POST", "servers/retry"): self._retry,
            ("POST", "stop"): self._stop,
        }

    async def handle(self, request: Request, path: str) -> Response:
        require_operator(request, self._broker)
        if (action := self._actions.get((request.method, path))) is None:
            known = ", ".join(f"{method} /admin/{name}" for method, name in self._actions if name)
            raise Rejected(404, f"there is no such action; there are: {known}")
        try:
            return json_response(await action(request))
        except msgspec.DecodeError as error:
            raise Rejected(400, str(error)) from None
        except LookupError as error:
            raise Rejected(409, str(error)) from None
        except StoreUnavailable as error:
            raise Rejected(503, f"nothing was changed: {error}") from None

    async def healthy(self, request: Request, path: str) -> Response:
        return json_response({"ok": True})

    async def ready(self, request: Request, path: str) -> Response:
        ready = await self._broker.journal.store.writable()
        return json_response({"ok": ready}, 200 if ready else 503)

    async def _status(self, request: Request) -> dict[str, Any]:
        broker = self._broker
        servers = [
            {
                "name": name,
                "state": server.state,
                "tools": sum(tool.startswith(f"{name}.") for tool in broker.catalog.pins),
                "connections": server.links,
                "last_error": server.health.last_error,
            }
            for name, server in self._servers.running.items()
        ]
        return {
            "version": __version__,
            "pid": os.getpid(),
            "config": str(broker.config.path),
            "policy_hash": broker.config.policy.hash,
            "rules": len(broker.config.policy.rules),
            "contracts": [str(contract) for contract in broker.config.contracts if contract.served],
            "reload_failed": [str(problem) for problem in broker.reload_problems],
            "policy_errors": [str(problem) for problem in broker.catalog.errors],
            "watched": broker.watched,
            "log_problem": broker.journal.store.problem,
            "sessions": len(broker.sessions),
            "servers": servers,
        }

    async def _reload(self, request: Request) -> dict[str, Any]:
        try:
            warnings = await self._broker.reload(_OPERATOR)
        except ConfigError as error:
            raise Rejected(422, f"{error}\nreload failed; the last good config stays in force") from None
        return {"policy_hash": self._broker.config.policy.hash, "warnings": [str(problem) for problem in warnings]}

    async def _retry(self, request: Request) -> dict[str, Any]:
        await self._broker.journal.note("retry", {"by": _OPERATOR})
        for server in self._servers.running.values():
            server.retry()
        return {}

    async def _stop(self, request: Request) -> dict[str, Any]:
        with suppress(StoreUnavailable):  # A broker whose log has failed must still be able to stop.
            await self._broker.journal.note("stop_asked", {"by": _OPERATOR})
        self._stop_broker()
        return {}

    async def _accept(self, request: Request) -> dict[str, Any]:
        seen = msgspec.json.decode(await request.read_json(1 << 20), type=_Acceptance).tools
        await self._broker.accept(seen, _OPERATOR)
        return {"accepted": list(seen)}

    async def _release(self, request: Request) -> dict[str, Any]:
        asked = msgspec.json.decode(await request.read_json(1 << 20), type=_Release)
        await self._broker.release(asked.operation, _OPERATOR, force=asked.force)
        return {"released": asked.operation}
