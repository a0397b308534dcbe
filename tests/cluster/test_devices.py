"""A node on the Triton kernels beside a native one: real processes, NIXL and a shared disk."""

import pytest

from kv_cache.tiers.admin import cache_stats
from kv_cache.tiers.settings import TierSettings
from node.devices import UNPROVEN
from tests.support.checkpoints import tiny_model
from tests.support.cluster import wait_until
from tests.support.each_device import on_each_device
from tests.support.pairs import nodes

PROMPT = list(range(10, 46))  # two blocks and a part of one
SHORT = {"max_tokens": 3}


def agree(found, wanted):
    """The two sets of kernels round differently."""
    assert [token for token, _ in found] == [token for token, _ in wanted]
    assert [value for _, value in found] == pytest.approx([v for _, v in wanted], abs=0.05)


@on_each_device
def test_blocks_cross_between_a_device_and_the_host_and_through_their_disk(device, tmp_path):
    # The interpreter is slow, which must not look like an outage.
    both = {"disk_cache": tmp_path, "cache_timeout": 60, "peer_timeout": 60, "max_model_len": 64}
    both |= {"kv_cache_tokens": 64, "inbox_tokens": 256, "max_num_seqs": 2}
    triton = both | {"kernels": "triton", "device": device}
    triton["tensor_parallel_size"] = 2 if device == "cpu" else 1  # two would take two GPUs
    with nodes(tiny_model(), native=both | {"device": "cpu"}, triton=triton) as board:
        assert board.infos["triton"].kernels == "triton"
        assert UNPROVEN not in board.nodes["triton"].log  # it is about several GPUs
        wanted, _ = board.ask("native", PROMPT, **SHORT)
        for decode, prefill in (("triton", "native"), ("native", "triton")):
            for transfer, origin in (("push", "pushed"), ("pull", "pulled")):
                salt = f"{prefill} {transfer}"
                found, account = board.ask(decode, PROMPT, prefill, transfer, salt, **SHORT)
                assert getattr(account.prompt_tokens, origin) == len(PROMPT) - 1
                agree(found, wanted)

        board.ask("triton", PROMPT, salt="stored", max_tokens=1)
        board.ask("triton", list(range(100, 162)), max_tokens=1)  # takes the whole paged cache
        # Six prompts of two full blocks and one of three, each of two heads.
        wait_until(lambda: cache_stats(TierSettings(disk_cache=tmp_path))[0].entries == 30)
        for node in ("triton", "native"):
            found, account = board.ask(node, PROMPT, salt="stored", **SHORT)
            assert (account.prompt_tokens.offloaded, account.load_failures) == (32, 0)
            agree(found, wanted)
        board.wait_idle()
