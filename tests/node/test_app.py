import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from protocol.link import Dialled
from protocol.peers import PEER_PATH
from tests.support.local_nodes import local_node
from transfer.probe import PROBE_PATH


async def test_a_node_is_healthy_before_it_has_joined_unless_the_probe_asks_for_that():
    async with local_node("node") as local:

        async def health(**params):
            return (await local.http.get("/health", params=params)).status_code

        assert await health(joined=True) == 200  # It has no proxy to join.
        local.core.settings.proxy = "http://proxy:8000"
        assert (await health(), await health(joined=True)) == (200, 503)
        with local.node.standing.joined(object()):
            assert await health(joined=True) == 200


async def test_without_a_secret_a_node_can_open_a_link_but_a_web_page_or_a_gateways_client_cannot():
    async with local_node("node") as local:
        url = local.core.info.url
        for path in (PEER_PATH, PROBE_PATH):
            (await Dialled.open(url + path, None, 60)).abort()
            with pytest.raises(InvalidStatus, match="403"):
                await connect(f"ws{url[4:]}{path}", proxy=None)
