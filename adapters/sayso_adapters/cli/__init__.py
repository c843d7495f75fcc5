"""The `sayso` command. Each command imports what it needs when it runs, so that all of them start fast."""


def main() -> None:
    from sayso_adapters.cli.root import sayso

    sayso(prog_name="sayso")
