"""What a caller without a key can hold of a service: bounded time, sockets and memory."""

import socket
import ssl
from contextlib import ExitStack, suppress

import pytest

from api.http import idle
from api.http.connection import MAX_HEADER_BYTES, MAX_PIPELINED
from tests.support.scripted_api import MODEL, scripted_api
from tests.support.servers import certificate

KEY = {"x-api-key": "the-key-of-this-test"}
GET = b"GET /version HTTP/1.1\r\n"
CHUNKED = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
UNFINISHED = {
    "nothing": b"",
    "hello": b"\x16\x03\x01\x01\x00",
    "headers": GET,
    "second request": GET + b"\r\n" + GET,
    "refused body": CHUNKED + b"1",
}


@pytest.fixture(scope="module")
def keyed():
    with scripted_api(api_key=KEY["x-api-key"]) as api:
        yield api


def call(api, data):
    line = socket.create_connection(("127.0.0.1", api.port), 60)
    line.sendall(data)
    return line


def until_closed(line):
    received = b""
    with suppress(ConnectionResetError):
        while data := line.recv(2**16):
            received += data
    return received


def test_a_connection_that_brings_no_request_is_closed_in_time(keyed, monkeypatch):
    monkeypatch.setattr(idle, "IDLE_SECONDS", 0.2)
    with ExitStack() as stack:
        lines = {name: stack.enter_context(call(keyed, data)) for name, data in UNFINISHED.items()}
        answered = {name for name, line in lines.items() if until_closed(line)}
    assert answered <= {"second request", "refused body"}


def test_an_idle_connection_over_https_makes_room_too(tmp_path, monkeypatch):
    cert, key = certificate(tmp_path)
    trust = ssl.create_default_context(cafile=cert)
    with scripted_api(ssl_certfile=cert, ssl_keyfile=key) as api:
        monkeypatch.setattr(idle, "MAX_IDLE", 2)
        with trust.wrap_socket(call(api, b""), server_hostname="127.0.0.1") as line:
            line.sendall(GET + b"\r\n")
            assert line.recv(12) == b"HTTP/1.1 200"
            with call(api, b""), call(api, b""):
                assert until_closed(line).endswith(b"}")


def test_idle_connections_make_room_oldest_first_and_a_stream_goes_on(monkeypatch):
    monkeypatch.setattr(idle, "MAX_IDLE", 3)
    with scripted_api() as api, ExitStack() as stack:
        api.backend.pause_after = 1
        asked = {"model": MODEL, "prompt": "Hi", "stream": True}
        stream = stack.enter_context(api.http.stream("POST", "/v1/completions", json=asked))
        lines = []
        for _ in range(5):
            lines.append(stack.enter_context(call(api, GET + b"\r\n")))
            assert lines[-1].recv(12) == b"HTTP/1.1 200"
        until_closed(lines[0])
        lines[-1].sendall(GET + b"Connection: close\r\n\r\n")
        assert b"HTTP/1.1 200" in until_closed(lines[-1])
        api.backend.pause_after = 100
        assert stream.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("start", [b"GET /", GET + b"Name: ", CHUNKED + b"0\r\nName: "])
def test_an_endless_url_header_or_trailer_is_refused(keyed, start):
    with call(keyed, start) as line, pytest.raises(ConnectionError):
        for _ in range(2**10):  # This is more than the kernel's buffers take.
            line.sendall(b"a" * MAX_HEADER_BYTES)


def test_long_headers_and_bodies_are_taken_any_number_of_times(keyed):
    headers = KEY | {"x-long": "a" * (MAX_HEADER_BYTES // 2)}
    asked = {"model": MODEL, "prompt": "Hi", "padding": "a" * 16 * MAX_HEADER_BYTES}
    for _ in range(4):
        assert keyed.http.post("/v1/completions", json=asked, headers=headers).status_code == 200


def test_requests_may_be_pipelined_but_not_without_end(keyed):
    request, last = GET + b"\r\n", GET + b"Connection: close\r\n\r\n"
    with call(keyed, request * (MAX_PIPELINED - 1) + last) as line:
        assert until_closed(line).count(b"HTTP/1.1 200") == MAX_PIPELINED
    with call(keyed, request * 4 * MAX_PIPELINED + last) as line:
        assert until_closed(line).count(b"HTTP/1.1 200") < MAX_PIPELINED
