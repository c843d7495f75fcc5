"""`sayso contracts new` and `sayso contracts import`. Neither ever replaces a file."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sayso_adapters.cli.context import FAILED, Stop, config_option, json_option, project_config
from sayso_adapters.cli.output import counted, note, plain, print_json

if TYPE_CHECKING:
    from sayso_adapters.drafts.draft import Draft


@click.command()
@click.argument("name")
@click.option("--version", help="By default 1.0.0, or for a contract that exists, its next major.")
@config_option
def new(name: str, version: str | None, given: str | None) -> None:
    """Write a contract and its handler, or copy one that exists as a new version."""
    from semantic_version import Version

    from sayso.config.load import files_of, load
    from sayso.config.locate import FILE_NAME, find_config
    from sayso.config.source import ConfigError, Source, shown
    from sayso.config.validate import validate
    from sayso.contracts.history import interfaces
    from sayso.contracts.settings import ContractSettings
    from sayso_adapters.drafts import starter

    keys = {"name": name, "version": version or "1.0.0", "input": {}, "output": {}}
    try:
        validate(ContractSettings, keys, Source(Path(), ""))
    except ConfigError as error:
        raise Stop(error.problems[0].text) from None
    path = find_config(given, working_folder=True) or Path.cwd() / FILE_NAME
    files = {} if path.exists() else {path: starter.CONFIG}
    note(f"config: {shown(path)}")
    config = load(path, serving=False, drafting=True) if path.exists() else None
    if earlier := config.contracts.versions.get(name) if config else None:
        last, known = earlier[-1], interfaces(config.contracts, config.shelf.lock) if config else {}
        highest = max(Version(one["version"]) for one in known.values() if one["name"] == name)
        source, version = last.source, version or str(highest.next_major())
        if source.path.suffix == ".py":
            raise Stop(f"{name} is declared at {last.problem(('version',), '').place}; give it a version there")
        if f"{name}@{version}" in known:
            raise Stop(f"{name} {version} exists")
        file = source.path.with_name(f"{name}-{version}{source.path.suffix}")
        files[file] = starter.next_version(source.text, earlier[-1].spec.version, version)
    else:
        module, file = f"{name.replace('-', '_')}_handler", path.parent / "contracts" / f"{name}.toml"
        files |= {
            file: starter.contract(name, version or "1.0.0", module),
            path.parent / f"{module}.py": starter.HANDLER,
        }
    for taken in filter(Path.exists, files):
        raise Stop(f"{shown(taken)} exists; nothing was written")
    for target, text in files.items():
        _write(target, text)
        click.echo(plain(f"wrote {shown(target)}"))
    if config and file not in files_of(path, config.settings.contracts):
        note(f'to serve it, add "{file.parent.name}/*{file.suffix}" to "contracts" at the top of {shown(path)}')


@click.command("import")
@click.argument("document", required=False, type=Path)
@click.option("--server", help="Draft from this server's tools, in place of a document.")
@click.option("--only", multiple=True, metavar="GLOB", help="Only the operations or tools with such a name.")
@click.option("--prefix", default="", help="A word to begin each name with.")
@click.option("--url", help="Where the service is, in place of what the document says.")
@click.option("--out", type=Path, default="contracts", show_default=True, metavar="FOLDER", help="Where to write.")
@config_option
@json_option
def import_contracts(
    document: Path | None,
    server: str | None,
    only: tuple[str, ...],
    prefix: str,
    url: str | None,
    out: Path,
    given: str | None,
    as_json: bool,
) -> None:
    """Draft contracts from an OpenAPI 3.0 or 3.1 DOCUMENT, or from a server's tools."""
    from sayso_policies.rules import matches

    def wanted(name: str) -> bool:
        return matches(name, only or ["*"])

    if (document is None) == (server is None):
        raise click.UsageError("give either an OpenAPI DOCUMENT or --server NAME")
    if document:
        from sayso_adapters.drafts.documents import read_document
        from sayso_adapters.drafts.openapi import Importer

        drafts = list(Importer(read_document(document), url, prefix).drafts(wanted))
    else:
        from sayso.catalog import Catalog
        from sayso_adapters.cli.definitions import looked_at, stored_pins
        from sayso_adapters.drafts.server import drafts as drafts_of
        from sayso_policies.conditions import suggest_or_list

        config = project_config(given)
        if server is None or server not in config.settings.servers:
            raise Stop(f'there is no server "{server}"{suggest_or_list(server or "", config.settings.servers)}')
        catalog = Catalog(config, looked_at(config, stored_pins(config), [server], keep=True))
        drafts = list(drafts_of(catalog, server, prefix, wanted))
    for draft in drafts:
        if draft.text and (file := out / f"{draft.name}.toml").exists():
            draft.text, draft.notes = None, [f"{file} exists"]
        elif draft.text:
            _write(file, draft.text)
    _report(drafts, out, as_json)


def _report(drafts: Sequence["Draft"], out: Path, as_json: bool) -> None:
    written, skipped = ([draft for draft in drafts if bool(draft.text) is flag] for flag in (True, False))
    if as_json:
        print_json(
            {"from": one.origin, "file": str(out / f"{one.name}.toml") if one.text else None, "left_out": one.notes}
            for one in drafts
        )
    else:
        affected = defaultdict(list)
        for draft in written:
            click.echo(plain(f"wrote {out / draft.name}.toml ({draft.origin})"))
            for text in draft.notes:
                affected[text].append(draft.name)
        for text, names in affected.items():  # Each file lists its own at its top.
            more = f" and {len(names) - 3:,} more" * (len(names) > 3)
            click.echo(plain(f"left out of {', '.join(names[:3])}{more}: {text}"))
        for why in dict.fromkeys(draft.notes[-1] for draft in skipped):
            click.echo(plain(f"skipped {', '.join(one.origin for one in skipped if one.notes[-1] == why)}: {why}"))
    note(f"{counted(len(written), 'contract')} drafted, {len(skipped):,} skipped")
    if variables := sorted({name for draft in written for name in re.findall(r"\$\{(\w+_SECRET)\}", draft.text or "")}):
        note(f"their credentials come from {', '.join(variables)}")
    if not written:
        raise click.exceptions.Exit(FAILED)
    note(f'to serve them, the config needs: contracts = ["{out / "*.toml"}"]')


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise Stop(f"{path}: cannot be written: {error.strerror}") from None
