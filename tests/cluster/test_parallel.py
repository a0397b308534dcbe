"""Hand-offs between nodes of different parallel sizes, and the loss of a rank."""

import os
import signal

import pytest

from kv_cache.keys import block_keys, fingerprint, root_key
from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.cluster import free_port, is_alive, wait_until
from tests.support.pairs import SECRET, nodes
from tests.support.relay import overwrite, relay

PROMPT = prompt_of(150)
RECEIVED = {"direction": "received"}
SIZES = {"one": 1, "two": 2, "four": 4}
OPTIONS = {name: {"tensor_parallel_size": size} for name, size in SIZES.items()}


def assert_close(tokens, expected):
    """Sums over ranks round differently, so a near tie may go either way and end the agreement."""
    agreed = 0
    for (token, logprob), (other, other_logprob) in zip(tokens, expected, strict=True):
        assert logprob == pytest.approx(other_logprob, abs=0.1)
        if token != other:
            break
        agreed += 1
    assert agreed >= 3


class TestTwoKvHeads:
    """Size 2 splits the heads, and size 4 holds each of them twice."""

    @pytest.fixture(scope="class")
    @staticmethod
    def fleet():
        port = free_port()
        with relay(port, SECRET) as between:
            options = OPTIONS | {"relayed": OPTIONS["two"] | {"port": port}}
            options["relayed"]["advertise_url"] = between.url
            with nodes(tiny_model(), **options) as fleet:
                fleet.relay = between
                yield fleet

    @pytest.mark.parametrize("transfer", ["push", "pull"])
    @pytest.mark.parametrize("pair", ["one-two", "two-one", "two-four", "four-one"])
    def test_ranks_move_their_shares_between_any_two_sizes(self, fleet, pair, transfer):
        prefill, decode = pair.split("-")
        tokens, account = fleet.ask(decode, PROMPT, prefill, transfer)
        assert (account.prompt_tokens.computed, account.load_failures) == (1, 0)
        assert_close(tokens, fleet.ask("one", PROMPT)[0])
        fleet.wait_idle()

    @pytest.mark.parametrize("transfer", ["push", "pull"])
    def test_equal_sizes_agree_bit_for_bit(self, fleet, transfer):
        tokens, account = fleet.ask("two", PROMPT, "relayed", transfer)
        assert (tokens, account.prompt_tokens.computed) == (fleet.ask("two", PROMPT)[0], 1)

    def test_a_share_that_fails_on_one_rank_fails_for_all_once(self, fleet):
        (second_rank,) = fleet.nodes["two"].services_and_ranks()

        def spoil(chunk):
            fleet.relay.reset()
            overwrite(second_rank.pid, fleet.relay.address_of(chunk, 3))

        fleet.relay.on_chunk = spoil
        tokens, account = fleet.ask("two", PROMPT, "relayed")
        assert (account.prompt_tokens.pushed, account.load_failures) == (48, 1)
        assert tokens == fleet.ask("two", PROMPT)[0]
        fleet.wait_idle()

    @pytest.mark.parametrize(("name", "blow"), [("two", signal.SIGKILL), ("four", signal.SIGSTOP)])
    def test_a_rank_that_dies_or_hangs_takes_its_node_and_all_ranks_down(self, fleet, name, blow):
        node = fleet.nodes[name]
        ranks = [rank.pid for rank in node.services_and_ranks()]
        assert len(ranks) == SIZES[name] - 1
        os.kill(ranks[-1], blow)
        assert node.process.wait(20) == 1
        assert "Ending this node: rank" in node.log
        assert not any(map(is_alive, ranks))

    def test_a_killed_node_leaves_no_rank_even_a_frozen_one(self, fleet):
        (rank,) = fleet.nodes["relayed"].services_and_ranks()
        rank.suspend()
        fleet.nodes["relayed"].process.kill()
        wait_until(lambda: not is_alive(rank.pid), 10)


def test_the_latent_kv_of_mla_crosses_nixl_once_at_every_size():
    model = tiny_model("deepseek_v3", first_k_dense_replace=100)  # no routing, so no near ties
    with nodes(model, **OPTIONS) as fleet:
        expected, moved = fleet.ask("one", PROMPT)[0], []
        for prefill, decode in (("four", "one"), ("one", "two"), ("two", "four")):
            for transfer in ("push", "pull"):
                before = fleet.nodes[decode].metrics()("kvrelay_transfer_bytes_total", **RECEIVED)
                tokens, account = fleet.ask(decode, PROMPT, prefill, transfer)
                assert account.prompt_tokens.computed == 1
                assert_close(tokens, expected)
                after = fleet.nodes[decode].metrics()("kvrelay_transfer_bytes_total", **RECEIVED)
                moved.append(after - before)
        fleet.wait_idle()
        layout = fleet.infos["one"].layout
        block = len(layout["groups"][0]["layers"]) * layout["block_size"] * layout["width"] * 2
        assert moved == [10 * block] * 6


class TestAllThreeSizes:
    """One node has two stages. The other's two ranks hold whole experts, and different blocks."""

    @pytest.fixture(scope="class")
    @staticmethod
    def disk(tmp_path_factory):
        return tmp_path_factory.mktemp("disk")

    @pytest.fixture(scope="class")
    @staticmethod
    def fleet(disk):
        options = {
            "stages": {"disk_cache": disk, "pipeline_parallel_size": 2},
            "experts": {
                "disk_cache": disk,
                "tensor_parallel_size": 2,
                "enable_expert_parallel": True,
            },
        }
        with nodes(tiny_model("deepseek_v3"), **options) as fleet:
            yield fleet

    @pytest.mark.parametrize("transfer", ["push", "pull"])
    @pytest.mark.parametrize("pair", ["stages-experts", "experts-stages"])
    def test_a_hand_off_gives_the_tokens_of_a_node_that_computes_all(self, fleet, pair, transfer):
        prefill, decode = pair.split("-")
        tokens, account = fleet.ask(decode, PROMPT, prefill, transfer)
        assert (account.prompt_tokens.computed, account.load_failures) == (1, 0)
        assert_close(tokens, fleet.ask(decode, PROMPT)[0])
        fleet.wait_idle()

    @pytest.mark.parametrize("pair", ["stages-experts", "experts-stages"])
    def test_what_one_stored_is_a_hit_for_the_other(self, fleet, disk, pair):
        writer, reader = pair.split("-")
        prompt = [*prompt_of(144), 7]
        expected, _ = fleet.ask(writer, prompt, salt=pair)
        last = block_keys(root_key(fingerprint(fleet.infos[writer].layout), pair), prompt, 16)[-1]
        wait_until(lambda: any(disk.rglob(f"{last.hex()}-*-8")), 20, "the last block to be stored")
        tokens, account = fleet.ask(reader, prompt, salt=pair)
        assert (account.prompt_tokens.offloaded, account.prompt_tokens.computed) == (144, 1)
        assert_close(tokens, expected)
