"""Hand-offs between nodes of different parallel sizes, and the loss of a rank."""

import os
import signal

import msgspec
import pytest

from benchmarks.servers import free_port
from engine.checkpoint import Checkpoint
from kv_cache.keys import block_keys, fingerprint, root_key
from tests.support.answers import arguments, prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.cluster import is_alive, serve, wait_until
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
    """The prefill node has two stages. The decode node's two ranks hold whole experts, and
    different blocks."""

    @pytest.fixture(scope="class")
    @staticmethod
    def disk(tmp_path_factory):
        return tmp_path_factory.mktemp("disk")

    @pytest.fixture(scope="class")
    @staticmethod
    def cluster(disk):
        sizes = {
            "prefill_pipeline_parallel_size": 2,
            "decode_tensor_parallel_size": 2,
            "decode_enable_expert_parallel": True,
        }
        # Every token goes to every expert, so that no near tie in the routing tells sizes apart.
        routing = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
        with serve(tiny_model("deepseek_v3", **routing), disk_cache=disk, **sizes) as cluster:
            yield cluster

    @staticmethod
    def ask(cluster, prompt, node=None, salt=None):
        """Tokens with their logprobs, and the account, from the proxy or a node by itself."""
        request = arguments(cluster, prompt, salt=salt)
        request |= request.pop("extra_body") | {"logprobs": 0}
        url = cluster.node(node)["url"] if node else cluster.url
        reply = cluster.http.post(f"{url}/v1/completions", json=request).raise_for_status().json()
        [choice] = reply["choices"]
        logprobs = choice["logprobs"]["token_logprobs"]
        return list(zip(choice["token_ids"], logprobs, strict=True)), reply["kvrelay"]

    def test_the_proxy_s_hand_offs_give_the_tokens_of_a_node_that_computes_all(self, cluster):
        names = "tensor_parallel_size", "pipeline_parallel_size", "expert_parallel"
        sizes = {node["role"]: [node[name] for name in names] for node in cluster.nodes().values()}
        assert sizes == {"prefill": [1, 2, False], "decode": [2, 1, True]}
        answers = [self.ask(cluster, PROMPT) for _ in range(2)]  # one in each home
        for _, account in answers:
            assert account["prompt_tokens"]["pushed"] == len(PROMPT) - 1
            assert account["load_failures"] == 0
        assert answers[0][0] == answers[1][0]
        assert_close(answers[0][0], self.ask(cluster, PROMPT, "decode-0")[0])
        cluster.wait_idle()

    @pytest.mark.parametrize(
        ("writer", "reader"), [("prefill-0", "decode-0"), ("decode-0", "prefill-0")]
    )
    def test_what_one_stored_is_a_hit_for_the_other(self, cluster, disk, writer, reader):
        prompt, layout = [*prompt_of(144), 7], Checkpoint.open(cluster.model).layout(16)
        expected, _ = self.ask(cluster, prompt, writer, salt=writer)
        root = root_key(fingerprint(msgspec.to_builtins(layout)), writer)
        names = [f"{key.hex()}-*.kv" for key in block_keys(root, prompt, 16)]
        wait_until(lambda: all(any(disk.rglob(name)) for name in names), 20, "the stores")
        tokens, account = self.ask(cluster, prompt, reader, salt=writer)
        assert account["prompt_tokens"]["offloaded"] == 144
        assert_close(tokens, expected)
