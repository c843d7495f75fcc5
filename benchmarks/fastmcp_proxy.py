"""FastMCP's proxy at its fastest, on one reused client: `fastmcp_proxy.py PORT UPSTREAM_URL`."""

import sys

import uvloop
from fastmcp import Client
from fastmcp.server import create_proxy


async def main(port, upstream):
    async with Client(upstream) as client:
        await create_proxy(client).run_http_async(
            host="127.0.0.1",
            port=int(port),
            json_response=True,
            show_banner=False,
            log_level="warning",
            uvicorn_config={"access_log": False},
        )


uvloop.run(main(*sys.argv[1:]))
