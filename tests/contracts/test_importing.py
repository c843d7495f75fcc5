"""Drafts from an OpenAPI document and from a server's tools load, work, and say what they leave out."""

import json
import sys

import pytest

from tests.contracts.service import service
from tests.contracts.shelf import serve
from tests.harness import rule, scripted

DOCUMENT = """
openapi: 3.0.3
info: {title: Depot, version: "1"}
servers: [{url: "/relative"}]
security: [{token: []}]
paths:
  /boxes/{boxId}:
    parameters: [{$ref: "#/components/parameters/Id"}]
    get:
      operationId: getBox
      parameters:
        - {name: "fields[]", in: query, explode: false, schema: {type: array, items: {type: string}}}
        - {name: X-Country, in: header, schema: {type: string, enum: [no, on, 12:30], default: no}}
        - {name: seen, in: cookie, schema: {type: string}}
      responses:
        200: {description: A box, content: {application/json: {schema: {$ref: "#/components/schemas/Box"}}}}
        404: {description: No such box}
    patch:
      operationId: updateBox
      security: [{key: []}]
      requestBody: {content: {application/merge-patch+json: {schema: {$ref: "#/components/schemas/Box"}}}}
      responses: {204: {description: Done}}
    delete:
      responses: {204: {description: Done}}
  /boxes/{boxId}/seal:
    post:
      operationId: sealBox
      parameters: [{$ref: "#/components/parameters/Id"}]
      responses: {200: {description: Seals, content: {application/json: {schema: {type: array, items: {type: integer}}}}}}
  /j/${HOME}:
    get:
      responses: {204: {description: Done}}
  /photos:
    post:
      requestBody: {content: {multipart/form-data: {schema: {type: object}}}}
      responses: {204: {description: Done}}
    get:
      responses: {200: {description: Far, content: {application/json: {schema: {$ref: "other.yaml#/Photo"}}}}}
    head:
      responses: {200: {description: Done}}
components:
  securitySchemes:
    token: {type: http, scheme: bearer}
    key: {type: apiKey, in: query, name: api_key}
  parameters:
    Id: {name: boxId, in: path, required: true, schema: {type: integer, minimum: 0, exclusiveMinimum: true}}
  schemas:
    Box:
      allOf:
        - {type: object, properties: {id: {type: integer, readOnly: true}}}
        - required: [id]
          properties:
            size: {type: string, nullable: true, enum: [s, m, null], format: shoe}
            inside: {type: array, items: {$ref: "#/components/schemas/Box"}}
"""


def test_an_openapi_document(project):
    (project.folder / "api.yaml").write_text(DOCUMENT)
    assert "give --url" in project.run("contracts", "import", "api.yaml").stdout
    with service() as api:
        command = ("contracts", "import", "api.yaml", "--url", api.url, "--json")
        report = {one["from"]: (one["file"], one["left_out"]) for one in json.loads(project.run(*command).stdout)}
        assert {origin: notes for origin, (file, notes) in report.items() if not file} == {
            "GET /j/${HOME}": ['it has "${", which Sayso would take for a variable'],
            "POST /photos": ["its body is multipart/form-data, and Sayso sends JSON or a form"],
            "GET /photos": ['it refers to "other.yaml#/Photo", which is not in this document'],
            "HEAD /photos": ["HEAD has no result to describe"],
        }
        file, notes = report["GET /boxes/{boxId}"]
        assert notes == [
            'the cookie parameter "seen", whose encoding Sayso does not write',
            'the format "shoe" is not enforced',
        ]
        assert '# Left out: the format "shoe"' in (project.folder / file).read_text()
        assert (project.run(*command).returncode, project.run(*command).stdout.count("exists")) == (1, 4)

        secrets = {"DEPOT_TOKEN_SECRET": "token-5f1c77", "DEPOT_KEY_SECRET": "key-90ab34"}
        client = serve(project, rule("seal", "allow", tools="seal_box"), env=secrets).client()
        box = {"id": 1, "size": None, "inside": [{"id": 2, "size": "s"}]}
        api.answers += [(200, box | {"unlisted": 1}), (404, {}), (204, b""), (200, [7])]
        assert client.post("get_box", {"boxId": 1, "fields": ["a", "b"], "X-Country": "no"}).json == box
        assert client.call("get_box", {"boxId": 2}).text == "NOT_FOUND: No such box"
        assert client.post("update_box", {"boxId": 1, "size": None}).json == {}
        assert client.post("seal_box", {"boxId": 1}).json == {"result": [7]}
        wrong = client.post("update_box", {"boxId": 0, "id": 1, "inside": [{"size": "xl"}]}).json["fields"]
        assert {one["field"] for one in wrong} == {"boxId", "id", "inside[0].size"}
        assert client.call("delete_boxes_box_id", {"boxId": 1}).code == "APPROVAL_PENDING"
    get, bare, patch, seal = api.seen
    assert (get.path, get.headers["X-Country"], get.headers["Authorization"]) == (
        "/boxes/1?fields%5B%5D=a,b",
        "no",
        "Bearer token-5f1c77",
    )
    assert "X-Country" not in bare.headers  # The service applies its own defaults.
    assert (patch.path, patch.headers["Content-Type"], patch.body) == (
        "/boxes/1?api_key=key-90ab34",
        "application/merge-patch+json",
        b'{"size":null}',
    )
    assert seal.body == b""


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "swagger: '2.0'", "convert it from Swagger 2"),
        ("a.yaml", "openapi: 3.1.0\npaths:\n\t/a: 1", "a.yaml:3: not valid YAML"),
        ("a.json", '{"openapi": "3.1.0",\n}', "a.json:2: not valid JSON"),
        ("a.yaml", "<html></html>", "this is not OpenAPI 3.0 or 3.1"),
    ],
)
def test_a_document_that_cannot_be_read(project, name, text, cause):
    (project.folder / name).write_text(text)
    result = project.cli("contracts", "import", str(project.folder / name))
    assert (result.exit_code, cause in result.stderr) == (2, True)


@pytest.mark.slow
def test_a_servers_tools(project):
    server = (
        f"[servers.time]\ncommand = '{sys.executable}'\nargs = ['-m', 'mcp_server_time']\nshare = 'all'\n{scripted()}"
    )
    project.write(server).cli(
        "contracts", "import", "--server", "s", "--only", "echo", "--out", str(project.folder / "contracts")
    )
    project.write(server).cli(
        "contracts", "import", "--server", "time", "--only", "get_*", "--out", str(project.folder / "contracts")
    )
    client = serve(project, server).client()
    assert [tool for tool in client.tools() if "time" in tool] == ["time_get_current_time", "time_convert_time"]
    assert client.post("time_get_current_time", {"timezone": "UTC"}).json["timezone"] == "UTC"
    assert json.loads(client.post("s_echo").json["text"])["calls"] == 1  # It declares no output.
    assert client.call("time_get_current_time", {"timezone": "Nowhere"}).code == "TOOL_FAILED"
