"""What real nodes tell their schedulers about a job's urgency."""

from msgspec.structs import replace

from protocol.jobs import Targets
from tests.support.answers import prompt_of
from tests.support.local_nodes import local_node


async def test_neither_a_resumed_stream_nor_a_job_whose_kv_lies_ready_awaits_anothers_load():
    async with local_node("p") as prefill, local_node("d") as decode:
        prompt = prompt_of(100)
        _, leased = prefill.lease(prompt, "lease")
        jobs = {
            "handed off": decode.ask(prompt, prefill.source),
            "computed here": decode.ask(prompt),
            "resumed": decode.ask(prompt, prefill.source, output=[5]),
            "moved": decode.ask(prompt, replace(prefill.source, holds=96)),
            "leased": decode.ask(prompt, leased, salt="lease"),
        }
        requests = (*decode.scheduler.active, *decode.scheduler.waiting)
        waiting = {request.owner for request in requests if request.may_await}
        assert [name for name in jobs if jobs[name].running in waiting] == [*jobs][:2]
        for job in jobs.values():
            await job


async def test_the_prefill_node_gets_the_deadline_less_the_margin(monkeypatch):
    async with local_node("p") as prefill, local_node("d") as decode:
        exports, add = [], prefill.scheduler.add
        monkeypatch.setattr(prefill.scheduler, "add", lambda new: (exports.append(new), add(new)))
        await decode.ask(prompt_of(100), prefill.source, targets=Targets(10_000, 100, waited=1000))
        [export] = exports
        assert (export.targets.first_token, export.targets.gap) == (10_000, 100)
        assert 1200 < export.targets.waited < 1300
