"""`sayso login`: signing in to a server with OAuth."""

from typing import TYPE_CHECKING

import click

from sayso_adapters.cli.context import FAILED, Stop, config_option, config_path
from sayso_adapters.cli.output import plain

if TYPE_CHECKING:
    from sayso.config.settings import ServerSettings
    from sayso_adapters.mcp.upstream.oauth import Login


@click.command()
@click.argument("server")
@config_option
def login(server: str, given: str | None) -> None:
    """Sign in to a server in your browser. Sayso keeps the tokens."""
    import asyncio

    from sayso.config.load import load
    from sayso.state import StateDir
    from sayso_adapters.cli.operator import ask_broker
    from sayso_adapters.mcp.upstream.oauth import Login
    from sayso_policies.conditions import suggest_or_list

    config = load(config_path(given), serving=False)
    remote = {name: settings for name, settings in config.settings.servers.items() if settings.url}
    if server not in remote:
        raise Stop(f'there is no server "{server}" with a url{suggest_or_list(server, remote)}')
    if server in config.lacking:
        raise Stop(f"the variable {config.lacking[server]} is not set")
    if remote[server].has_own_key:
        raise Stop(f'the server "{server}" has an Authorization header; remove it to sign in')
    state = StateDir(config.state_dir)
    asyncio.run(_sign_in(Login(server, remote[server], state), remote[server]))
    if state.broker_url():
        ask_broker(config.path, "POST", "servers/retry")
    click.echo(f'signed in to "{server}"')


async def _sign_in(login: "Login", settings: "ServerSettings") -> None:
    import httpx2
    from mcp.client import oauth

    try:
        if (challenge := login.take_wanted_scopes()) is None:
            # Its rejection says where to sign in, and for which scopes.
            async with httpx2.AsyncClient(headers=settings.headers, timeout=30) as http:
                probe = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
                async with http.stream(
                    "POST", login.url, json=probe, headers={"Accept": "application/json, text/event-stream"}
                ) as response:
                    challenge = oauth.Challenge.from_response(response, login.url)
        await oauth.authorize_in_browser(login.auth(oauth.authorize_in_browser), challenge)
    except oauth.PreRegistrationRequiredError as error:
        where = f'[servers.{login.name}.oauth] with issuer = "{error.issuer}" and its client_id'
        raise Stop(
            plain(f"this server takes only clients that you register with it; then add {where}"), FAILED
        ) from None
    except oauth.OAuthError as error:
        raise Stop(plain(f"could not sign in: {error}"), FAILED) from None
    except httpx2.HTTPError as error:
        raise Stop(f"could not reach the server ({type(error).__name__})", FAILED) from None
