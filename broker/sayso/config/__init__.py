"""Finding, reading and checking `sayso.toml` and its policy files."""
