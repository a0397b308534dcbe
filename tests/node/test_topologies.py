"""Real nodes with different stages hand off and store KV, and give the tokens of one stage."""

from contextlib import AsyncExitStack

import pytest
import pytest_asyncio
from msgspec.structs import replace

from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.local_nodes import job_for, local_node

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = prompt_of(150)
SAMPLED = {"temperature": 1.0, "logprobs": 0, "max_tokens": 6}


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["gemma3", "qwen3_5"])
async def nodes(request, tmp_path_factory):
    """By their number of stages. One has an inbox that is smaller than a recurrent state."""
    model, disk = tiny_model(request.param), tmp_path_factory.mktemp("disk")
    usual = {"lean": True, "disk_cache": disk, "max_num_batched_tokens": 64}
    options = {1: {}, 2: {"cpu_cache": "8MiB"}, 3: {"inbox_tokens": 64}}
    async with AsyncExitStack() as stack:
        yield {
            stages: await stack.enter_async_context(
                local_node(f"s{stages}", model, pipeline_parallel_size=stages, **usual | own)
            )
            for stages, own in options.items()
        }


async def served(node, source=None, **how):
    """The choices, and where the prompt's tokens came from."""
    asked = node.ask(PROMPT, source, **SAMPLED | how)
    counts = (account := await asked).prompt_tokens
    sources = {name: getattr(counts, name) for name in counts.__struct_fields__}
    sources["failures"] = account.load_failures
    return asked.choices, {name: count for name, count in sources.items() if count}


@pytest.mark.parametrize(
    ("sender", "receiver", "transfer"),
    [(2, 1, "push"), (1, 2, "push"), (3, 2, "push"), (2, 3, "pull"), (3, 1, "pull")],
)
async def test_a_hand_off_recomputes_nothing(nodes, sender, receiver, transfer):
    source = replace(nodes[sender].source, transfer=transfer)
    choices, sources = await served(nodes[receiver], source)
    assert sources == {f"{transfer}ed": len(PROMPT) - 1, "computed": 1}
    assert choices == (await served(nodes[1]))[0]


async def test_a_lease_is_pulled_from_stages(nodes):
    _, source = nodes[3].lease(PROMPT, "leased")
    choices, sources = await served(nodes[2], source, salt="leased")
    assert sources == {"pulled": len(PROMPT) - 1, "computed": 1}
    assert choices == (await served(nodes[1]))[0]


async def test_stages_hand_off_through_a_store(nodes):
    stored = await nodes[2].node.prefill.store(job_for(PROMPT, salt="store"))
    choices, sources = await served(nodes[3], stored, salt="store")
    assert sources == {"offloaded": len(PROMPT) - 1, "computed": 1}
    assert choices == (await served(nodes[1]))[0]


@pytest.mark.parametrize(
    ("writer", "reader", "tier"), [(3, 1, "disk"), (1, 3, "disk"), (2, 2, "host")]
)
async def test_what_one_stored_is_a_hit_for_another(nodes, writer, reader, tier):
    salt = f"stored by {writer}"
    expected, _ = await served(nodes[writer], salt=salt)
    await nodes[writer].empty_cache()
    before = nodes[reader].count("loaded_tokens", source=tier) or 0
    choices, sources = await served(nodes[reader], salt=salt)
    loaded = nodes[reader].count("loaded_tokens", source=tier) - before
    assert loaded >= 128 and sources == {"offloaded": loaded, "computed": len(PROMPT) - loaded}
    assert choices == expected
