"""Signing in to a server with OAuth, on the SDK's client. The tokens stay in the state folder, and no agent sees them.

The SDK is imported only for a server that has been signed in to.
"""

import asyncio
import importlib
import time
from collections.abc import Callable, Set
from contextlib import suppress
from typing import TYPE_CHECKING

from sayso.config.settings import OAuthSettings, ServerSettings
from sayso.state import StateDir, StateError
from sayso_adapters.mcp.upstream.transport import Unauthorized

if TYPE_CHECKING:
    from mcp.client.oauth import AuthorizationHandler, Challenge, UserAuth

_CACHE_SECONDS = 5.0  # The SDK renews a token well before it expires.


class Login:
    """One server's sign-in, as it is stored."""

    def __init__(self, name: str, settings: ServerSettings, state: StateDir) -> None:
        self.name, self.url = name, settings.url or ""
        self._settings, self._state = settings.oauth or OAuthSettings(), state
        self._folder = state.path / "oauth" / name

    @property
    def exists(self) -> bool:
        return self._folder.exists()

    def auth(self, handler: "AuthorizationHandler | None" = None) -> "UserAuth":
        from mcp.client import oauth

        own, client = self._settings, None
        if own.issuer and own.client_id:
            client = oauth.RegisteredClient(issuer=own.issuer, client_id=own.client_id, client_secret=own.client_secret)
        settings = oauth.ServerSettings(
            client=client,
            issuer=own.issuer,
            scopes=own.scopes,
            redirect_uri=own.redirect_uri,
            allow_fixed_redirect_uri=own.redirect_uri is not None,
        )
        self._state.path.mkdir(0o700, parents=True, exist_ok=True)
        app = oauth.OAuthApp(
            "Sayso",
            store=oauth.FileOAuthStore(self._folder, encryption_key=None),
            authorization_handler=handler,
            client_metadata_url=own.client_metadata_url,
            server_settings={self.url: settings},
        )
        return app.auth(self.url, user_id="operator")

    def challenge(self, status: int, header: str) -> "Challenge | None":
        import httpx2
        from mcp.client.oauth import Challenge

        return Challenge.from_response(httpx2.Response(status, headers={"WWW-Authenticate": header}), self.url)

    def want_scopes(self, header: str) -> None:
        """Keep a demand for more scopes, for the next `sayso login` to ask for."""
        with suppress(StateError):
            self._state.write_private(f"oauth/{self.name}/challenge", header)

    def take_wanted_scopes(self) -> "Challenge | None":
        file = self._folder / "challenge"
        if not file.exists():
            return None
        header = file.read_text()
        file.unlink()
        return self.challenge(403, header)


class OAuthTokens:
    """Shared by all of a server's links, so that they make one refresh between them."""

    def __init__(self, login: Login, conceal: Callable[[Set[str]], None]) -> None:
        self._login, self._conceal = login, conceal
        self._auth: UserAuth | None = None
        self._token: str | None = None
        self._good_until = 0.0
        self._lock = asyncio.Lock()
        self._sign_in = f"it needs a person to sign in, with `sayso login {login.name}`"

    def forget(self) -> None:
        self._good_until = 0.0

    async def current(self) -> str | None:
        if time.monotonic() >= self._good_until:
            async with self._lock:
                if time.monotonic() >= self._good_until:
                    await self._fetch(None, None)
        return self._token

    async def after_rejection(self, token: str | None, status: int, challenge: str) -> str | None:
        if status == 403 and "insufficient_scope" not in challenge:
            return None
        async with self._lock:
            if self._token == token:
                if status == 403:
                    self._login.want_scopes(challenge)
                await self._fetch(token, (status, challenge))
        if self._token is None and "bearer" in challenge.lower():
            raise Unauthorized(self._sign_in)
        return self._token

    async def _fetch(self, rejected: str | None, rejection: tuple[int, str] | None) -> None:
        if self._login.exists:
            oauth = await asyncio.to_thread(importlib.import_module, "mcp.client.oauth")
            self._auth = self._auth or self._login.auth()
            try:
                challenge = self._login.challenge(*rejection) if rejection else None
                self._token = await self._auth.get_access_token(rejected_token=rejected, challenge=challenge)
            except oauth.AuthorizationRequiredError:
                if await self._auth.get_tokens():
                    raise Unauthorized(self._sign_in) from None
                self._token = None
            except oauth.OAuthError as error:
                raise Unauthorized("its sign-in could not be renewed", str(error)) from None
            self._conceal({self._token} if self._token else set())
        self._good_until = time.monotonic() + _CACHE_SECONDS
