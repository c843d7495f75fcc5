"""The `sayso` command. Each command imports what it needs when it runs, so that all of them start fast."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["stdio"]:
        from sayso_adapters.relay.stdio import fast_main

        fast_main(sys.argv[2:])
    from sayso_adapters.cli.root import sayso

    sayso(prog_name="sayso")
