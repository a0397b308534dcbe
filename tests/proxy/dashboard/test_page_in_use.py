"""The pages in Chromium: during faults, without a mouse, and beside other sites."""

import re
from contextlib import AsyncExitStack, aclosing

import pytest
from aiohttp import web
from playwright.async_api import expect

from benchmarks.stand_in import RefusedError
from proxy.dashboard.history import MAX_REQUESTS, MAX_RUNNING_SHOWN
from tests.support.browser import dashboard, fits, plot, rows, send, site, under_prefix, until_live
from tests.support.front import SECRET, proxy, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

LONG = 60000


async def begin(stack, front, max_tokens=LONG):
    """A stream that has had its first token. Closing it is the client's hang-up."""
    stream = await stack.enter_async_context(aclosing(front.events(max_tokens=max_tokens)))
    await anext(stream)
    return stream


async def test_a_moved_request_stays_in_sight_with_each_attempt_until_it_has_ended(browser):
    async with proxy() as front, AsyncExitStack() as stack, dashboard(browser, front.url) as page:
        await front.join("prefill-0")
        first = await front.join("decode-0", 0.1)
        moved = await begin(stack, front)
        await front.join("decode-1", 0.1)
        front.links[first].cancel()
        await until(lambda: len(front.dispatcher.fleet.ready) == 2)
        async with AsyncExitStack() as newer:
            for _ in range(MAX_RUNNING_SHOWN + 2):
                await begin(newer, front)
            await expect(page.locator("#unlisted")).to_contain_text("2 older requests")
            await page.get_by_label("Troubled").check()
            await expect(rows(page).locator(".outcome")).to_have_text(["running"])
            await expect(rows(page).locator(".routes s")).to_have_text("prefill-0 → decode-0")
            await rows(page).locator("summary").click()
            await expect(rows(page).locator(".attempt")).to_have_text(
                [
                    re.compile("^Attempt 1.*prefill-0 → decode-0.*moved off decode-0"),
                    re.compile("^Attempt 2.*prefill-0 → decode-1 (?!.*decode-0)"),
                ]
            )
        await until(lambda: len(front.dispatcher.jobs) == 1)
        await moved.aclose()
        await page.get_by_label("All").check()
        # It was the first to arrive, but the last to end.
        await expect(rows(page).locator(".outcome")).to_have_text(["cancelled"] * 10)
        await expect(rows(page).last.locator(".routes s")).to_have_count(1)


async def test_an_open_row_learns_how_it_ended_or_says_that_it_cannot_know(browser):
    async with (
        proxy() as front,
        proxy() as restarted,
        under_prefix(front) as gateway,
        AsyncExitStack() as stack,
        dashboard(browser, gateway.root, "", "status of 502") as page,
    ):
        await front.join("decode-0", 0.01)
        ending, _ = await begin(stack, front), await begin(stack, front)
        outcomes = rows(page).locator(".outcome")
        await expect(outcomes).to_have_text(["running", "running"])
        await rows(page).first.locator("summary").click()

        gateway.front = None
        await expect(outcomes).to_have_text(["unknown", "unknown"])
        await ending.aclose()
        await until(lambda: len(front.dispatcher.jobs) == 1)
        for _ in range(MAX_REQUESTS):
            await front.complete(max_tokens=1)
        gateway.front = front
        await expect(outcomes).to_have_text(["running", "cancelled"])

        gateway.front = restarted
        await expect(rows(page).first).to_contain_text("has restarted")
        await expect(outcomes).to_have_text(["unknown", "cancelled"])


async def test_pressing_send_twice_sends_once_and_cancels_nothing(browser):
    async with proxy() as front, dashboard(browser, front.url) as page:
        await front.join("decode-0", 0.02)
        await until_live(page)
        send, stop = (page.get_by_role("button", name=name) for name in ("Send", "Stop"))
        await page.get_by_label("Max tokens").fill(str(LONG))
        await page.locator("#prompt").fill("Hello")
        await send.dblclick(delay=30)
        await page.keyboard.press("Enter")
        await expect(rows(page).locator(".outcome")).to_have_text(["running"])
        await expect(page.locator("#try-status")).to_have_text("Streaming…")
        await stop.dblclick(delay=30)
        await expect(rows(page).locator(".outcome")).to_have_text(["cancelled"])


async def test_a_finger_and_the_keyboard_reach_what_a_pointer_gets_by_hovering(browser):
    phone = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
    async with (
        proxy() as front,
        AsyncExitStack() as stack,
        dashboard(browser, front.url, **phone) as page,
    ):
        await front.join("prefill-0")
        await front.join("decode-0", 0.02)
        await begin(stack, front)
        await until_live(page)
        meaning = page.locator("#meaning")
        await page.locator("#phases").get_by_role("button", name="transfer").tap()
        await expect(meaning).to_contain_text("Waiting for KV")
        assert await fits(page)
        await page.locator(".node").last.tap()
        await expect(meaning).to_be_empty()
        await expect(page.locator("#node-detail")).to_contain_text(
            re.compile("in use.*1 hand-off", re.S)
        )
        await plot(page, "Output").locator("svg").tap()
        await expect(plot(page, "Output").locator("figcaption")).to_contain_text("s ago")

        await rows(page).locator("summary").press("Enter")
        await page.keyboard.press("Tab")
        total = rows(page).locator("summary .number").last
        await expect(total).not_to_have_text(await total.text_content())  # The focus survives it.
        await page.keyboard.press("Enter")
        await expect(meaning).to_contain_text("Hits come in whole blocks")
        await page.keyboard.press("Escape")
        await expect(meaning).to_be_empty()
        await expect(page.locator(".legend li:not(:has(.word))")).to_have_text(
            [re.compile("^output")]
        )


async def test_the_api_page_describes_and_calls_the_routes_behind_a_path_prefix(browser):
    async with (
        proxy() as front,
        under_prefix(front) as gateway,
        dashboard(browser, gateway.root, "docs/") as page,
    ):
        await front.join("decode-0")
        chat = page.locator(".opblock", has_text="/v1/chat/completions")
        await chat.get_by_text("Answer a conversation").click()
        await chat.get_by_role("button", name="Try it out").click()
        await chat.get_by_role("button", name="Execute").click()
        await expect(chat.locator(".live-responses-table")).to_contain_text("chat.completion")
        await expect(chat.locator(".request-url")).to_contain_text(f"{gateway.root}/v1/chat")
        await chat.get_by_role("tab", name="Schema").first.click()
        await expect(chat.get_by_text("0 takes the likeliest token")).to_be_visible()


async def test_another_site_can_call_only_if_it_is_allowed_and_a_rebound_name_never(browser):
    async def blank(request):
        return web.Response(text="<title>A site</title>", content_type="text/html")

    post = """(url) => fetch(url, {method: "POST", body: '{"prompt": "Hi"}'})
        .then((response) => response.status, () => "hidden")"""
    async with (
        site("other.test", blank) as other,
        site("app.test", blank) as app,
        proxy(allowed_origins=app) as front,
        await browser.new_page() as page,
    ):
        await front.join("decode-0")
        for origin, seen, served in ((other, "hidden", 0), (app, 200, 1)):
            await page.goto(origin)
            assert await page.evaluate(post, f"{front.url}/v1/completions") == seen
            assert len((await front.http.get("/dashboard/data")).json()["requests"]) == served
        rebound = await page.goto(front.url.replace("127.0.0.1", "other.test") + "/cluster")
        assert rebound.status == 403 and "--allowed-hosts" in await rebound.text()


async def test_the_page_shows_models_and_refused_nodes_and_asks_the_model_that_is_chosen(browser):
    name = "<b>&amp;"
    async with proxy(other_models=name) as front, dashboard(browser, front.url) as page:
        await front.join("decode-0")
        await front.join("decode-1", names=[name])
        with pytest.raises(RefusedError):
            await front.stand_in("decode-2", names=["third"]).serve(front.url, SECRET)
        await expect(page.locator("#versions li b")).to_have_text([front.model, name])
        await expect(page.locator("#versions li").last).to_contain_text("100% of traffic")
        await expect(page.locator("#refused-nodes")).to_contain_text("decode-2 is refused")
        await page.locator("#try-model").select_option(name)
        await send(page, "Hi", 2)
        await expect(page.locator("#try-account")).to_contain_text("decode-1")
