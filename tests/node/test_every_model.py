"""Every family, weight format and KV type, on each way that KV travels between real nodes.

A case joins one of each, so a new family or format is covered as soon as it is registered.
"""

from contextlib import AsyncExitStack
from itertools import cycle, islice

import pytest
from msgspec.structs import replace

from benchmarks.quantize import FORMATS
from benchmarks.random_model import FAMILIES
from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.local_nodes import local_node, until
from tests.support.quantized import quantized_model

PROMPT = prompt_of(81)
"""Past each window and top-k. Its hand-off ends with a block, so a receiver can pass it all on."""
SAMPLED = {"temperature": 1.0, "logprobs": 0, "max_tokens": 5}
AXES = (FAMILIES, [None, *FORMATS], ["auto", "fp8", "fp8"])
CASES = list(islice(zip(*map(cycle, AXES), strict=False), max(map(len, AXES))))


async def answer(node, salt, source=None, origin=None, prompt=PROMPT):
    """The tokens with their logprobs. All of the prompt but one token must come from `origin`."""
    asked = node.ask(prompt, source, salt=salt, **SAMPLED)
    account = await asked
    assert account.load_failures == 0
    assert origin is None or getattr(account.prompt_tokens, origin) == len(prompt) - 1
    return asked.choices[0]


@pytest.mark.parametrize(("family", "weights", "kv"), CASES)
async def test_tokens_are_identical_on_every_path(tmp_path, family, weights, kv):
    model = quantized_model(weights, family) if weights else tiny_model(family)
    options = {"lean": True, "kv_cache_dtype": kv, "max_num_batched_tokens": 32}
    async with AsyncExitStack() as stack:

        def start(name, **own):
            return stack.enter_async_context(local_node(name, model, **options | own))

        one = await start("one", disk_cache=tmp_path)
        two = await start("two", tensor_parallel_size=2)

        # Sums over ranks round differently. So KV goes to the other size and back, and must then
        # give the tokens of the node that computed it.
        for home, away in ((two, one), (one, two)):
            salt = home.source.id
            expected = await answer(home, salt)
            await answer(away, salt, home.source, "pushed")
            await home.empty_cache()
            pull = replace(away.source, transfer="pull", tiers=["disk"])
            assert await answer(home, salt, pull, "pulled") == expected

        await one.empty_cache()
        assert await answer(one, salt, origin="offloaded") == expected

        # A node dies with a stream that it has begun, and with a prompt that it owes.
        doomed, prompt = await start("doomed"), PROMPT[:-6]
        expected = await answer(one, "alone", prompt=prompt)
        begun = await answer(doomed, "begun", one.source, "pushed", prompt)
        doomed.stepping.clear()
        owed = one.ask(prompt, doomed.source, **SAMPLED)
        await until(lambda: doomed.scheduler.oldest_step)
        doomed.kill()
        resumed = one.ask(prompt, output=[token.id for token in begun[:2]], **SAMPLED)
        assert (await owed).load_failures == 1
        await resumed
        assert begun == owed.choices[0] == begun[:2] + resumed.choices[0] == expected
