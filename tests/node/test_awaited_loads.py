"""Which of a node's jobs may wait for a load that brings their prefix for another job."""

from msgspec.structs import replace

from tests.support.answers import prompt_of
from tests.support.local_nodes import local_node


async def test_neither_a_resumed_stream_nor_a_job_whose_kv_lies_ready_may_wait():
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
