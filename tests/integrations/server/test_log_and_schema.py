"""The log's line for each request, and the OpenAPI schema, each held against what real requests get."""

import json
import logging
import re
import socket
from contextlib import closing
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import jsonschema
import pytest
import requests
from fastapi.openapi.models import OpenAPI
from PIL import Image
from servers import begin, held_up, post, saved, server_thread
from support import noise, quick_vae, wait_until

from benchmarks.serving import BYTE_FRAMES, query_for
from halovae.integrations.server.bundles import Bundles

TOKEN = "sesame"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
Z = noise(1, 4, 2, 2, 3)


@pytest.fixture(scope="module")
def vae(few_layers_bundle):
    return quick_vae(few_layers_bundle(), backend="torch")


@pytest.fixture(scope="module")
def url(vae):
    with server_thread(vae, token=TOKEN) as address:
        yield address


def with_password(url):
    return url.replace("//", f"//anyone:{TOKEN}@")


@pytest.fixture
def line_of(caplog):
    """Returns the fields of the one line that has an id. It is written just after the answer has been sent."""
    caplog.set_level(logging.DEBUG, "halovae")

    def find(request_id):
        wait_until(lambda: f" id={request_id} " in caplog.text)
        (line,) = [message for message in caplog.messages if f" id={request_id} " in message]
        return dict(field.split("=") for field in line.split(" "))

    return find


def test_a_line_has_what_happened(url, line_of):
    before = datetime.now(UTC) - timedelta(milliseconds=1)
    answer = post(f"{with_password(url)}/decode", Z, **BYTE_FRAMES)
    fields = line_of(answer.headers["X-Request-ID"])
    began, seconds, after = datetime.fromisoformat(fields.pop("time")), float(fields.pop("seconds")), datetime.now(UTC)
    assert before <= began <= after and 0 < seconds <= (after - before).total_seconds()
    assert fields == {
        "id": answer.headers["X-Request-ID"],
        "method": "POST",
        "route": "/decode",
        "size": "3x4x6",
        "batch": "1",
        "received": str(Z.nbytes),
        "sent": str(3 * 4 * 6 * 3),
        "status": "200",
    }


def test_every_answer_has_an_id_of_its_own_and_a_line(url, line_of):
    answers = {
        ("/live", "200", "-"): requests.get(f"{url}/live"),
        ("/info", "401", "-"): requests.get(f"{url}/info"),
        ("/decode", "405", "-"): requests.get(f"{url}/decode"),
        ("-", "404", "-"): requests.get(f"{url}/docs"),
        ("/", "400", "-"): requests.post(url, headers=BEARER),
        ("/encode", "200", "1x5x7"): requests.post(
            f"{url}/encode", saved(Image.new("L", (7, 5)), "PNG"), headers=BEARER
        ),
    }
    for wanted, answer in answers.items():
        fields = line_of(answer.headers["X-Request-ID"])
        assert (fields["route"], fields["status"], fields["size"]) == wanted


def test_a_request_that_is_abandoned_has_a_line(vae, url, line_of):
    headers = {**BEARER, "Content-Length": Z.nbytes, "X-Request-ID": "from-a-proxy.1"}
    with held_up(vae) as (_, chunks):
        with closing(begin(f"{url}/decode", Z, headers=headers, output_type="pt")):
            wait_until(lambda: chunks)
        assert line_of("from-a-proxy.1")["status"] == "incomplete"


@pytest.mark.parametrize(
    ("target", "header"),
    [
        (f"GET /{TOKEN}", "A: b"),
        (f"GET /info?token={TOKEN}", f"Authorization: Bearer {TOKEN}"),
        (f"POST /decode?dtype={TOKEN}", f"Authorization: Bearer {TOKEN}"),
        (f"GET http://anyone:{TOKEN}@localhost/info", "A: b"),
        (f"{TOKEN} /live", f"User-Agent: {TOKEN}"),
        ("GET /live", f"X-Request-ID: {TOKEN}"),
        ("GET /live", f"X-Request-ID: my-{TOKEN}-1"),
        ("GET /live", "X-Request-ID: forged status=500"),
        ("GET /live", "X-Request-ID: forged\xe9\x85"),
        ("GET /live", f"X-Request-ID: {'forged' * 11}"),
        ("GET /%0Aforged%1B[2J", "A: b"),
    ],
)
def test_neither_a_token_nor_a_clients_text_reaches_the_log(url, line_of, caplog, target, header):
    address = urlsplit(url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as client:
        client.sendall(f"{target} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n{header}\r\n\r\n".encode("latin-1"))
        with client.makefile("rb") as answer:
            (request_id,) = re.findall("x-request-id: ([0-9a-f]{32})\r\n", answer.read().decode())
    assert len(line_of(request_id)) == 10
    assert TOKEN not in caplog.text and "forged" not in caplog.text


def check_fits(schema, answer):
    """The schema lists the answer's status, its type and its own headers, and describes its JSON."""
    operation = schema["paths"][urlsplit(answer.url).path][answer.request.method.lower()]
    described = operation["responses"][str(answer.status_code)]
    media_type = answer.headers["Content-Type"].partition(";")[0]
    content = described["content"][media_type]
    if media_type == "application/json":
        jsonschema.validate(answer.json(), {**content["schema"], "components": schema["components"]})
    own_headers = {name for name in answer.headers if name in ("shape", "dtype") or name.startswith("x-")}
    assert "x-request-id" in own_headers and own_headers <= {name.lower() for name in described["headers"]}
    return media_type


@pytest.mark.parametrize("names", [[""], ["a.b", "a-b"]])
def test_the_schema_is_true_to_the_routes(vae, names):
    with server_thread(Bundles(dict.fromkeys(names, vae)), token=TOKEN) as url:
        schema = requests.get(f"{url}/openapi.json", headers=BEARER).json()
        OpenAPI.model_validate(schema)
        operations = [(path, *each) for path, methods in schema["paths"].items() for each in methods.items()]
        assert len({operation["operationId"] for *_, operation in operations}) == len(operations) >= 8
        assert '"422"' not in json.dumps(schema) and "://" not in json.dumps(schema)
        for path, method, operation in operations:
            without, with_token = (requests.request(method, url + path, headers=each) for each in ({}, BEARER))
            assert (without.status_code == 401) == ("security" in operation) == (path not in ("/live", "/health"))
            assert with_token.status_code == (200 if method == "get" else 400)
            for answer in (without, with_token):
                check_fits(schema, answer)

        prefix, still = f"/{names[0]}".rstrip("/"), Z[:, :, :1].contiguous()
        decode, operation = f"{with_password(url)}{prefix}/decode", schema["paths"][f"{prefix}/decode"]["post"]
        forms = [{"output_type": "pt"}, {"output_type": "mp4"}, {"image_format": "png"}, {}]
        media_types = {check_fits(schema, post(decode, still, **form)) for form in forms}
        assert media_types == set(operation["responses"]["200"]["content"])
        assert check_fits(schema, post(decode, noise(1, 4, 99, 99))) == "application/json"
        assert check_fits(schema, post(f"{with_password(url)}{prefix}/encode", noise(1, 3, 4, 4))) == "tensor/binary"


def test_the_schemas_parameters_are_those_that_the_server_checks(url):
    schema = requests.get(f"{url}/openapi.json", headers=BEARER).json()
    for route, x, count in (("/decode", Z, 12), ("/encode", noise(1, 3, 4, 4), 5)):
        parameters = [each for each in schema["paths"][route]["post"]["parameters"] if each["in"] == "query"]
        assert len(parameters) == count
        for parameter in parameters:
            name, query = parameter["name"], query_for(x, output_type="pt")
            for value, is_refused in (("wrong", True), (None, parameter["required"])):
                answer = requests.post(url + route, x.numpy().tobytes(), params=query | {name: value}, headers=BEARER)
                assert (f"the parameter {name} is not valid" in answer.text) == is_refused
