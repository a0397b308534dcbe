"""Links and commands prove the cluster secret, never send it, and outlast its replacement."""

import asyncio
import socket
import ssl

import pytest
from pydantic import SecretStr
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from api.http import acceptor
from kvrelay.output import CommandError
from kvrelay.proxy_client import ProxyClient
from kvrelay.settings import ControlSettings
from protocol.link import Dialled, LinkError, PeerFrozen, PortClosed
from protocol.wire import LINK_PATH
from tests.support.cluster import Metrics
from tests.support.front import PROMPT, SECRET, proxy, until
from tests.support.servers import certificate
from tests.support.stand_in import answer

NEW = "the-next-secret-of-this-test"


async def status(url, **settings):
    return await asyncio.to_thread(ProxyClient(ControlSettings(url=url, **settings)).cluster)


@pytest.fixture(autouse=True)
def every_warning(monkeypatch):
    """Another test may have caused the same one within this minute."""
    monkeypatch.setattr(acceptor, "_warn", acceptor._warn.__wrapped__)


async def test_both_ends_name_a_wrong_secret(caplog):
    async with proxy() as front:
        for wrong in (SecretStr(NEW), None):
            with pytest.raises(LinkError, match="does not hold this cluster secret"):
                await Dialled.open(front.url + LINK_PATH, wrong, 60)
        with pytest.raises(CommandError, match="does not hold this cluster secret"):
            await status(front.url, cluster_secret=NEW)
        assert Metrics((await front.http.get("/metrics")).text)("kvrelay_refused_joins_total") == 3
    assert caplog.text.count("Refused 127.0.0.1: its cluster secret is not one") == 3


async def test_a_link_in_the_clear_is_refused_even_with_the_secret(caplog):
    async with proxy() as front:
        headers = {"Authorization": f"Bearer {SECRET}"}
        with pytest.raises(InvalidStatus, match="403"):
            await connect(f"ws{front.url[4:]}{LINK_PATH}", additional_headers=headers, proxy=None)
    assert "older release" in caplog.text


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_an_impostor_with_a_trusted_certificate_is_sent_nothing(
    scheme, tmp_path, monkeypatch
):
    cert, key = certificate(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    context, heard = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    context.load_cert_chain(cert, key)

    async def listen(reader, writer):
        heard.append(await reader.read(2**16))
        writer.write(b"HTTP/1.1 400 No\r\n\r\n")
        writer.close()

    how = {"ssl": context} if scheme == "https" else {}
    async with await asyncio.start_server(listen, "127.0.0.1", 0, **how) as impostor:
        url = f"{scheme}://127.0.0.1:{impostor.sockets[0].getsockname()[1]}"
        with pytest.raises(CommandError, match="gateway"):
            await status(url, cluster_secret=SECRET)
        with pytest.raises(LinkError, match="gateway"):
            await Dialled.open(url + LINK_PATH, SecretStr(SECRET), 60)
    assert len(heard) == (2 if scheme == "http" else 0)
    assert all(SECRET.encode() not in each and b"/cluster" not in each for each in heard)


async def test_a_frozen_process_and_a_closed_port_are_told_apart():
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        url = f"http://127.0.0.1:{frozen.getsockname()[1]}"
        with pytest.raises(PeerFrozen):
            await Dialled.open(url, SecretStr(SECRET), 1)
    with pytest.raises(PortClosed):
        await Dialled.open(url, SecretStr(SECRET), 60)


async def test_nodes_are_replaced_by_ones_with_the_new_secret_and_no_request_fails():
    async def ask():
        while not done:
            reply = await front.complete(max_tokens=40)
            assert reply.json()["choices"][0]["token_ids"] == answer(PROMPT, 1, 0, 40)

    async with proxy(cluster_secret=f"{SECRET} {NEW}") as front, asyncio.TaskGroup() as clients:
        done, front.secret = False, SECRET
        node = await front.join("decode-0", 0.002)
        clients.create_task(ask())
        for number, secrets in enumerate((f"{SECRET} {NEW}", f"{NEW} {SECRET}", NEW), 1):
            await until(lambda node=node: node.running)
            front.secret, old = secrets, node
            node = await front.join(f"decode-{number}", 0.002)
            (await front.control(f"{old.info.id}/drain", secrets.split()[0])).raise_for_status()
            assert (await status(front.url, cluster_secret=secrets))["nodes"]
        await until(lambda: node.running)
        done = True
