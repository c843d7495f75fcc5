"""Writing contracts into a project."""

import json

TOP = 'contracts = ["contracts/*"]'
AGENT = 'delegate = ["tenant"]\nattrs = { team = "care" }'
RECORDING = """
import json, pathlib, time, sayso

HERE = pathlib.Path(__file__).parent

def record(name, **fields):
    with open(HERE / "ran.jsonl", "a") as file:
        file.write(json.dumps([name, fields], default=repr) + "\\n")

def wait_for(name):
    while not (HERE / name).exists():
        time.sleep(0.005)
"""


def contract(project, name, body="", version="1.0.0", effect="read", input="{}", output="{}", python=None):
    (project.folder / "contracts").mkdir(exist_ok=True)
    file = project.folder / "contracts" / f"{name}-{version}.toml"
    handler = f'handler = {{ python = "handlers:{python}" }}\n' if python else ""
    head = f'name = "{name}"\nversion = "{version}"\neffect = "{effect}"\ninput = {input}\noutput = {output}\n'
    file.write_text(f"{head}{handler}{body}\n")
    return file


def handlers(project, text):
    (project.folder / "handlers.py").write_text(RECORDING + text)


def serve(project, text="", top="", agent="", **options):
    return project.serve(text, f"{TOP}\n{top}", f"{AGENT}\n{agent}", **options)


def ran(project, name):
    """The fields of each run of a handler."""
    file = project.folder / "ran.jsonl"
    lines = file.read_text().splitlines() if file.exists() else []
    return [fields for who, fields in map(json.loads, lines) if who == name]


def logged(project, reply):
    """The log's row for a reply of the HTTP door."""
    return project.sql("SELECT * FROM contract_calls WHERE id = ?", reply.headers["x-sayso-operation"])[0]


def last(project, tool):
    return project.sql("SELECT * FROM contract_calls WHERE tool = ? ORDER BY id DESC LIMIT 1", tool)[0]


def subject(tenant):
    return {"X-Sayso-Subject": json.dumps({"tenant": tenant})}
