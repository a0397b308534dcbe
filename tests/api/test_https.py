"""Clients' HTTPS, and what a caller gets on a service's one port, by what it has proved."""

import socket
import ssl
import subprocess
from contextlib import suppress

import httpx
import pytest
from pydantic import SecretStr

from api.http.https import CertificateError, https_context
from api.settings import ServiceSettings
from protocol.tls import cluster_tls, tls_url
from tests.support.cluster import wait_until
from tests.support.scripted_api import HANG, MODEL, scripted_api
from tests.support.servers import certificate

SECRET, KEY = "only-for-this-test", "the-key-of-this-test"
ASKED = {"model": MODEL, "prompt": "Say it", "stream": True}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    return certificate(tmp_path_factory.mktemp("https"))


@pytest.fixture(scope="module")
def node(pem):
    options = {"cluster_secret": SECRET, "api_key": KEY, "stall_seconds": 0.5, "on_node": True}
    with scripted_api(ssl_certfile=pem[0], ssl_keyfile=pem[1], **options) as api:
        yield api


@pytest.fixture
def https(node, pem):
    trust = ssl.create_default_context(cafile=pem[0])
    with httpx.Client(
        base_url=tls_url(node.url), verify=trust, trust_env=False, timeout=60
    ) as http:
        yield http


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_a_stream_arrives_over_https_and_is_refused_in_the_clear(node, https):
    node.backend.say("Every word of it")
    answer = https.post("/v1/completions", json=ASKED, headers=bearer(KEY))
    assert " word" in answer.text and answer.text.endswith("data: [DONE]\n\n")
    plain = node.http.post("/v1/completions", json=ASKED, headers=bearer(KEY))
    assert (plain.status_code, plain.json()["error"]["code"]) == (403, "https_required")


def test_a_client_that_stops_reading_is_dropped_over_https_too(node, https, caplog):
    node.backend.script = [70] * 100_000 + [HANG]
    asked = ASKED | {"max_tokens": None, "n": 16}
    with https.stream("POST", "/v1/completions", json=asked, headers=bearer(KEY)):
        wait_until(lambda: node.backend.streams[-1].closed)
    assert "read nothing" in caplog.text


def test_https_alone_makes_nobody_a_member(node, https):
    assert https.get("/v1/models").status_code == 401
    assert https.get("/v1/models", headers=bearer(SECRET)).status_code == 200


def test_a_member_needs_no_key_even_if_its_hello_comes_in_pieces(node):
    tls, incoming, outgoing = cluster_tls(SecretStr(SECRET)), ssl.MemoryBIO(), ssl.MemoryBIO()
    member = tls.client.wrap_bio(incoming, outgoing, server_hostname=tls.server_name)

    def finish(step):
        while True:
            with suppress(ssl.SSLWantReadError):
                return step()
            line.sendall(outgoing.read())
            assert incoming.write(line.recv(2**16)), "the server has closed"

    with socket.create_connection(("127.0.0.1", node.port), 60) as line:
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(ssl.SSLWantReadError):
            member.do_handshake()
        for size in (1, 2, 20):
            line.sendall(outgoing.read(size))
            node.http.get("/")  # The server has seen the piece by now, and serves others meanwhile.
        finish(member.do_handshake)
        member.write(b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert finish(member.read).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("path", "token", "status"),
    [
        *(("/v1/models", token, 401) for token in ("none", SECRET)),
        ("/v1/models", KEY, 200),
        *((path, "none", 401) for path in ("/version", "/nowhere", "/dashboard/data")),
        ("/version", KEY, 200),
        ("/nowhere", KEY, 404),
        *((path, "none", 200) for path in ("/docs", "/docs/files/swagger-ui.css", "/openapi.json")),
    ],
)
async def test_another_host_gets_only_static_pages_without_the_key(plain_node, path, token, status):
    far = httpx.ASGITransport(plain_node.app, client=("192.0.2.7", 4000))  # opens no socket
    async with httpx.AsyncClient(transport=far, base_url="http://node") as http:
        answer = await http.get(path, headers=bearer(token))
    assert answer.status_code == status
    assert token != SECRET or "only over HTTPS" in answer.text


@pytest.fixture(scope="module")
def plain_node():
    with scripted_api(on_node=True, cluster_secret=SECRET, api_key=KEY) as api:
        yield api


@pytest.fixture(scope="module")
def files(pem, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    cert, key = (file.read_text() for file in pem)
    certificate(folder / "other")
    texts = {"cert": cert, "key": key, "both": key + cert, "empty": "", "cut": cert[:200]}
    texts["windows"] = "\ufeff" + (cert + "\n" + key).replace("\n", "\r\n")
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
    lock = ["pkey", "-in", "key", "-aes128", "-passout", "pass:words", "-out", "locked"]
    subprocess.run(["openssl", *lock], cwd=folder, check=True)

    def load(cert, key):
        paths = {"ssl_certfile": cert and folder / cert, "ssl_keyfile": key and folder / key}
        return https_context(ServiceSettings(model="m", **paths))

    return load


@pytest.mark.parametrize("name", ["both", "windows"])
def test_one_file_may_hold_the_certificate_and_its_key(files, name):
    assert isinstance(files(name, None), ssl.SSLContext)


@pytest.mark.parametrize(
    ("cert", "key", "message"),
    [
        (None, "key", "--ssl-keyfile needs --ssl-certfile"),
        ("absent", "key", "--ssl-certfile .*absent: No such file"),
        ("cert", "other", "--ssl-keyfile .*other: Is a directory"),
        ("key", "cert", "--ssl-certfile .*key holds no certificate"),
        ("cert", None, "holds no private key in PEM format: give --ssl-keyfile"),
        ("cert", "empty", "--ssl-keyfile .*empty holds no private key"),
        ("cert", "other/key.pem", "is not that of the first certificate"),
        ("cert", "locked", "--ssl-keyfile .*locked has a passphrase"),
        ("cut", "key", "cannot use --ssl-certfile .*cut"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(files, cert, key, message):
    with pytest.raises(CertificateError, match=message):
        files(cert, key)
