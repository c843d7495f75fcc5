"""The command line as a client of a running broker's `/admin`."""

import json
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from sayso.config.locate import read_setting
from sayso_adapters.cli.context import BAD_USAGE, FAILED, Stop, state_of


def ask_broker(config: Path, method: str, action: str, body: object = None) -> Any:
    state = state_of(config)
    if (url := state.broker_url()) is None:
        raise Stop("no broker is running for this config; `sayso serve` or `sayso stdio` starts one", FAILED)
    key = read_setting(config, "operator_key") or state.key("operator")
    connection = HTTPConnection(url.removeprefix("http://"), timeout=30)
    try:
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        connection.request(method, f"/admin/{action}", None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        answer = json.loads(response.read())
    except (OSError, HTTPException, ValueError) as error:
        raise Stop(f"the broker at {url} does not answer ({type(error).__name__})", FAILED) from None
    finally:
        connection.close()
    if response.status != 200:
        raise Stop(answer["error"], BAD_USAGE if response.status == 422 else FAILED)
    return answer
