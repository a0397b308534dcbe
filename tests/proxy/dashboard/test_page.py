"""The page in Chromium: against a real cluster, and against stand-ins for what is rare."""

import asyncio
import json
import shutil

import pytest
from playwright.async_api import Error, expect

from protocol.errors import Failure
from tests.support.browser import KEY, dashboard, fits, plot, rows, send, under_prefix
from tests.support.checkpoints import tiny_model
from tests.support.cluster import serve
from tests.support.front import proxy, until
from tests.support.scheduled import status

pytestmark = pytest.mark.asyncio(loop_scope="module")

MARKUP = "<img/src=x><b>&amp;"


async def test_an_operator_unlocks_the_page_watches_a_real_cluster_and_tries_a_prompt(browser):
    with serve(tiny_model(), api_key=KEY) as cluster:

        def complete():
            cluster.client.completions.create(model=cluster.model, prompt=[5] * 40, max_tokens=4)

        complete()
        async with dashboard(browser, cluster.url, expected_errors="status of 40[01]") as page:
            await expect(page.locator("#key")).to_be_focused()
            await page.keyboard.type("wrong\n")
            await expect(page.get_by_text("The proxy refused that key.")).to_be_visible()
            assert "decode-0" not in await page.content()
            await page.keyboard.type(f"{KEY}\n")

            # What happened before the page was opened.
            await expect(page.locator(".node.ready .name")).to_have_text(["prefill-0", "decode-0"])
            await expect(page.locator("#flows text")).to_contain_text(["39 tokens", "nixl"])
            await expect(rows(page)).to_contain_text(["prefill-0 → decode-0"])
            await expect(plot(page, "first token").locator(".dots.main[d^=M]")).to_have_count(1)
            await expect(plot(page, "Output").locator(".bars[d^=M]")).to_have_count(1)

            complete()
            await expect(rows(page)).to_have_count(2)
            hits = plot(page, "Cache hit").locator("li")
            await expect(hits).to_have_text(["any cache40%", "decode node40%"])  # 32 of 80
            await expect(plot(page, "Cache hit")).to_contain_text("whole blocks of 16 tokens")
            await rows(page).first.locator("summary").press("Enter")
            await expect(
                rows(page).first.get_by_text("40 prompt tokens, 32 cached")
            ).to_be_visible()

            await send(page, "Hello", 12)
            account = page.locator("#try-account")
            await expect(account).to_contain_text("prefill-0 → decode-0 by nixl")
            same = cluster.client.chat.completions.create(
                model=cluster.model,
                messages=[{"role": "user", "content": "Hello"}],
                max_tokens=12,
                temperature=0,
            )
            assert await page.locator("#content").text_content() == same.choices[0].message.content
            await expect(account).to_contain_text(f"pushed{same.usage.prompt_tokens - 1}")

            await send(page, "x" * 5000, 1)
            await expect(page.locator("#try-error")).to_contain_text("4096")

            await page.reload()
            await expect(rows(page)).to_have_count(4)
            await page.get_by_role("button", name="Forget key").click()
            await expect(page.locator("#key")).to_be_focused()
            assert "decode-0" not in await page.content()
            assert await page.evaluate("sessionStorage.length + localStorage.length") == 0


async def test_markup_stays_text_and_a_model_without_a_template_continues_text(
    browser, tmp_path, monkeypatch
):
    model = shutil.copytree(tiny_model(), tmp_path / MARKUP)
    config = json.loads((model / "tokenizer_config.json").read_text())
    del config["chat_template"]
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    async with proxy(model=model, max_retries=0) as front:
        tokens = front.files.tokenizer.encode(MARKUP).ids
        monkeypatch.setattr("benchmarks.stand_in._token", lambda _, at: tokens[at % len(tokens)])
        await front.join(f"prefill-{MARKUP}")
        node = await front.join(f"decode-{MARKUP}")
        (await front.join("decode-sick")).report(unhealthy=MARKUP)
        await until(lambda: len(front.dispatcher.fleet.ready) == 2)
        await front.complete()
        node.fail = lambda job: Failure(500, MARKUP, MARKUP)
        await front.http.post(
            "/v1/completions", json=front.body(), headers={"X-Request-Id": MARKUP}
        )

        async with dashboard(browser, front.url, expected_errors="status of 500|Trusted") as page:
            await expect(page.get_by_text("no chat template")).to_be_visible()
            await send(page, MARKUP, 1)
            await expect(page.locator("#try-error")).to_contain_text(MARKUP)
            node.fail = lambda job: None
            await send(page, MARKUP, len(tokens))
            for place in ("#content", "#try-account", "#model", "#prefill-nodes", ".reason"):
                await expect(page.locator(place)).to_contain_text(MARKUP)
            await expect(page.locator("#flows title")).to_contain_text(MARKUP)
            failed = rows(page).filter(has=page.locator("code", has_text=MARKUP))
            await expect(failed).to_contain_text(f"500 {MARKUP}: {MARKUP}")
            assert await page.locator("img").count() == 1  # the logo
            with pytest.raises(Error, match="TrustedHTML"):
                await page.evaluate("document.body.innerHTML = '<b>'")


async def test_a_stream_is_followed_through_a_failover_a_stop_and_the_proxys_end(browser):
    async with (
        proxy(node_wait_timeout=0) as front,
        dashboard(browser, front.url, expected_errors="net::ERR_") as page,
    ):
        await expect(page.locator("#banner")).to_contain_text("no node is ready")
        await expect(page.get_by_text("No node has joined yet.")).to_be_visible()
        await expect(page.get_by_text("No requests yet.")).to_be_visible()
        await expect(page.get_by_text("Nothing in this time")).to_have_count(7)

        first = await front.join("decode-0", 0.02)
        await send(page, "Hello", 60000)
        await expect(page.locator("#content")).not_to_be_empty()
        second = await front.join("decode-1", 0.02)
        usual = second._served

        def after_a_failed_load(submit):
            served = usual(submit)
            served.account.load_failures = 1
            return served

        second._served = after_a_failed_load
        front.links[first].cancel()
        await expect(rows(page).locator("summary .mark")).to_have_count(2)
        await expect(rows(page)).to_contain_text("moved off decode-0, as its link closed")
        await expect(rows(page)).to_contain_text("A load of KV failed")
        await expect(page.locator(".node.down")).to_contain_text("decode-0")
        await expect(page.locator("#fleet-note")).to_contain_text("Colocated")
        await expect(page.locator("#banner")).to_be_hidden()

        await page.get_by_role("button", name="Stop").click()
        await expect(page.locator("#try-status")).to_have_text("Stopped.")
        await until(lambda: not second.running)

        await send(page, "Hello", 60000)
        await expect(page.locator("#content")).not_to_be_empty()
        await front.control("decode-1/drain")
        await expect(page.locator(".node.draining")).to_contain_text("decode-1")
        await expect(rows(page).locator(".outcome")).to_have_text(["running", "cancelled"])
        front.links[second].cancel()
        await expect(page.locator("#try-error")).to_contain_text("No node could take the request")
        await expect(page.locator("#content")).not_to_be_empty()

        front.proxy.stop()
        await expect(page.locator("#banner")).to_contain_text("Disconnected")
        await expect(page.locator("#status")).to_have_text("disconnected")


async def test_dozens_of_nodes_fit_a_phone_behind_a_path_prefix_and_the_page_reconnects(browser):
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    async with proxy(routing_policy="round-robin") as front, under_prefix(front) as gateway:
        names = [f"prefill-{n}" for n in range(12)] + [f"decode-{n}" for n in range(24)]
        await asyncio.gather(*map(front.join, names))
        for _ in range(24):
            await front.complete()
        async with dashboard(browser, gateway.root, "dashboard/", "status of 502", **phone) as page:
            await expect(page.locator(".node .name")).to_have_text(names)
            await expect(page.locator(".flow")).to_have_count(24)
            await page.locator(".node").last.focus()
            await expect(page.locator(".flow")).to_have_count(1)
            assert await fits(page)

            await plot(page, "first token").press("ArrowLeft")
            await expect(plot(page, "first token")).to_contain_text("1 s ago")
            await page.get_by_label("1 hour").check()
            await expect(plot(page, "Output")).to_contain_text("over 60 min")
            await expect(rows(page)).to_have_count(10)
            await page.get_by_role("button", name="Show 14 older").click()
            await expect(rows(page)).to_have_count(24)
            await page.get_by_label("Troubled").check()
            await expect(rows(page)).to_have_count(0)
            await send(page, "Hello", 3)
            await expect(page.locator("#try-status")).to_contain_text("3 tokens")

            gateway.front = None
            await expect(page.locator("#banner")).to_contain_text("HTTP 502")
            gateway.front = front
            await expect(page.locator("#status")).to_have_text("live")


async def test_targets_wanted_sizes_role_changes_and_a_moved_stream_are_explained(browser):
    async with proxy(ttft_target=1500) as front, dashboard(browser, front.url) as page:
        old = await front.join("decode-0", 0.05, follows_targets=True)
        old.report(**status())
        await expect(page.locator("#routing")).to_contain_text("first token 1.5 s, gap 100 ms")
        await expect(page.locator("#summary")).to_contain_text("Wanted0 + 1")
        await expect(page.locator("#roles")).to_be_hidden()

        await send(page, "Hello", 60000)
        await expect(page.locator("#content")).not_to_be_empty()
        new = await front.join("decode-1", 0.02, follows_targets=True)
        new.report(**status())
        old.report(**status(streams=30))
        await expect(rows(page).locator("summary .mark.move")).to_have_count(1)
        await rows(page).locator("summary").click()
        first, second = (rows(page).locator(".attempt").nth(n) for n in (0, 1))
        await expect(first).to_contain_text("decode-0 was crowded")
        await expect(second).to_contain_text("decode-1 · took the running stream over")
        await expect(rows(page).locator(".alarming, .stall")).to_have_count(0)

        old.report(role="prefill", role_reason=MARKUP)
        await front.join("prefill-0")
        await front.control("prefill-0/role", role="decode")
        await expect(page.locator("#role-changes li")).to_contain_text(
            [
                "prefill-0 became a decode node: an operator's order.",
                f"decode-0 became a prefill node: {MARKUP}.",
            ]
        )
        await expect(page.locator("#roles-note")).to_contain_text("prefill-0 does not report")
        await expect(page.locator("#decode-nodes")).to_contain_text("role pinned")
        await page.get_by_role("button", name="Stop").click()
