"""The proxy's pages in Chromium, in which every name under .test leads to this machine."""

import re
import socket
from contextlib import asynccontextmanager

from aiohttp import web
from playwright.async_api import expect

expect.set_options(timeout=30_000)

KEY = "only-for-this-page"


@asynccontextmanager
async def dashboard(browser, root, path="dashboard", expected_errors=None, **options):
    """The page must ask for nothing outside `root`, and log only the errors that are expected."""
    page = await browser.new_page(**options)
    urls, logged = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: logged.append(message.text))
    page.on("pageerror", lambda error: logged.append(str(error)))
    try:
        await page.goto(f"{root}/{path}")
        yield page
    finally:
        await page.close()
    assert [url for url in urls if not url.startswith(f"{root}/") or KEY in url] == []
    assert [t for t in logged if not (expected_errors and re.search(expected_errors, t))] == []


async def until_live(page):
    """The banner goes when the first node is seen. That moves every button from under a pointer."""
    await expect(page.locator("#status")).to_have_text("live")


async def send(page, prompt, max_tokens):
    await page.get_by_label("Max tokens").fill(str(max_tokens))
    await page.locator("#prompt").fill(prompt)
    await page.locator("#prompt").press("Control+Enter")


def plot(page, title):
    return page.locator("figure", has_text=title)


def rows(page):
    return page.locator("#requests details")


async def fits(page):
    return await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@asynccontextmanager
async def site(name, handler):
    """A web server on loopback. Its origin is returned."""
    runner = web.ServerRunner(web.Server(handler))
    listener = socket.create_server(("127.0.0.1", 0))
    await runner.setup()
    await web.SockSite(runner, listener).start()
    try:
        yield f"http://{name}:{listener.getsockname()[1]}"
    finally:
        await runner.cleanup()


class Gateway:
    """A reverse proxy as nginx is by default: it replaces Host, and says nothing of its own URL."""

    def __init__(self, front):
        self.front = front
        """Where it leads. With None, it answers 502."""
        self.root = None

    async def relay(self, request):
        if not request.path.startswith("/llm/a/"):
            return web.Response(status=404)
        if self.front is None:
            return web.Response(status=502)
        reply = await self.front.http.request(
            request.method,
            request.path_qs.removeprefix("/llm/a"),
            headers={k: v for k, v in request.headers.items() if k.lower() != "host"},
            content=await request.read(),
        )
        headers = {k: v for k, v in reply.headers.items() if k != "transfer-encoding"}
        return web.Response(status=reply.status_code, headers=headers, body=reply.content)


@asynccontextmanager
async def under_prefix(front):
    gateway = Gateway(front)
    async with site("gateway.test", gateway.relay) as origin:
        gateway.root = f"{origin}/llm/a"
        yield gateway
