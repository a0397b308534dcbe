"""`kvrelay serve --device cuda`, whose nodes share the GPU if there is only one."""

import json
import os
import signal
from importlib.util import find_spec

import pytest

from node.devices import gpu_count
from tests.cluster.test_fleet import disturbed, moved
from tests.support.answers import GREEDY, SEEDED, ask, ask_at_once, prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.cluster import flags, kvrelay, serve, wait_until

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "max_model_len": 2048, "max_num_seqs": 4, "pin_cores": False}
EXACT = ON_GPU | {"batch_invariant": True, "max_num_batched_tokens": 64}
PROMPTS = [prompt_of(length) for length in (2, 16, 17, 65, 200, 1000)]


@pytest.mark.parametrize(("transfer", "origin"), [("push", "pushed"), ("pull", "pulled")])
def test_a_hand_off_in_gpu_memory_gives_a_colocated_node_s_tokens(transfer, origin):
    with (
        serve(tiny_model(), transfer=transfer, wait=False, **EXACT) as split,
        serve(tiny_model(), prefill=0, **EXACT) as colocated,
    ):
        split.wait_healthy()
        for sampling in (GREEDY, SEEDED):
            answers = ask_at_once(split, PROMPTS, sampling=sampling)
            for prompt, answer in zip(PROMPTS, answers, strict=True):
                assert answer.sources.get(origin) == len(prompt) - 1, answer.account
                assert answer.tokens == ask(colocated, prompt, sampling=sampling).tokens
        split.wait_idle()


def test_two_stages_over_nccl_give_one_stage_s_tokens():
    if gpu_count() < 2:
        pytest.skip("needs two GPUs")
    with (
        serve(tiny_model(), pipeline_parallel_size=2, wait=False, **EXACT) as staged,
        serve(tiny_model(), prefill=0, **EXACT) as whole,
    ):
        staged.wait_healthy()
        for prompt, answer in zip(PROMPTS, ask_at_once(staged, PROMPTS), strict=True):
            assert answer.tokens == ask(whole, prompt).tokens
        staged.wait_idle()


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_drafts_in_graphs_change_no_token(family):
    """A random model's greedy answer soon repeats itself."""
    with (
        serve(tiny_model(family), prefill=0, speculation=False, wait=False, **EXACT) as plain,
        serve(tiny_model(family), prefill=0, **EXACT) as drafting,
    ):
        plain.wait_healthy()
        accepted = 0
        for prompt in PROMPTS:
            wanted, found = (ask(each, prompt, max_tokens=400) for each in (plain, drafting))
            assert found.tokens == wanted.tokens
            accepted += found.account["speculation"]["accepted"]
        assert accepted > 0


@pytest.mark.parametrize("tier", ["cpu_cache", "disk_cache"])
def test_blocks_that_left_the_gpu_come_back_from_a_tier(tier, tmp_path):
    place = {tier: "64MiB" if tier == "cpu_cache" else tmp_path}
    with serve(tiny_model(), prefill=0, kv_cache_tokens=2048, **place, **EXACT) as cluster:
        first = ask(cluster, PROMPTS[-1], salt="kept")
        stores = 2 * (1000 // 16)  # of two heads
        wait_until(lambda: cluster.metrics("decode-0")("kvrelay_tier_stores_total") >= stores)
        ask(cluster, prompt_of(2036))  # takes the whole paged cache
        again = ask(cluster, PROMPTS[-1], salt="kept")
        assert (again.sources["offloaded"], again.tokens) == (1000 // 16 * 16, first.tokens)
        cluster.wait_idle()


def test_with_batch_invariance_a_killed_node_s_streams_go_on_exactly():
    with serve(tiny_model(), decode=2, routing_policy="round-robin", **EXACT) as cluster:
        cluster.wait_ready("prefill-0", "decode-0", "decode-1")
        pid = cluster.pid_of("decode-0")
        assert moved(disturbed(cluster, lambda: os.kill(pid, signal.SIGKILL), stays_frozen=pid))
        cluster.wait_ready("decode-0", other_than=[pid])
        cluster.wait_idle()


@pytest.mark.parametrize("family", ["gemma3", "deepseek_v3"])
def test_by_default_scores_are_a_cpu_s_and_a_grammar_holds(family):
    model = tiny_model(family, num_experts_per_tok=8, topk_group=4)  # no tie between experts
    with (
        serve(model, prefill=0, max_model_len=2048, pin_cores=False, wait=False) as cpu,
        serve(model, **ON_GPU) as gpu,
    ):
        cpu.wait_healthy()
        request = {"model": gpu.model, "logprobs": 0, "extra_body": {"return_token_ids": True}}
        prompt = PROMPTS[-2]
        response = gpu.client.completions.create(prompt=prompt, n=2, seed=1, **request)
        assert response.kvrelay["prompt_tokens"]["pushed"] > 0
        for choice in response.choices:
            whole = {"prompt": prompt + choice.token_ids, "echo": True, "max_tokens": 0}
            for scorer in (cpu, gpu):
                scores = scorer.client.completions.create(**whole, **request).choices[0].logprobs
                wanted = pytest.approx(choice.logprobs.token_logprobs, abs=0.25)
                assert scores.token_logprobs[len(prompt) :] == wanted

        schema = {"name": "answer", "schema": {"enum": [{"a": 1}, {"b": 2}]}}
        reply = gpu.client.chat.completions.create(
            model=gpu.model,
            messages=[{"role": "user", "content": "Which?"}],
            response_format={"type": "json_schema", "json_schema": schema},
        )
        assert json.loads(reply.choices[0].message.content) in schema["schema"]["enum"]
        gpu.wait_idle()


def test_the_doctor_finds_the_gpu_and_moves_its_memory_between_nodes():
    if find_spec("nixl") is None:
        pytest.skip("needs NIXL")
    with serve(tiny_model(), **ON_GPU) as cluster:
        options = flags(url=cluster.url, kv_cache_tokens=4096, **ON_GPU)
        done = kvrelay("doctor", tiny_model(), *options, "--json")
        print(done.stdout, done.stderr)
        findings = json.loads(done.stdout)["findings"]
        assert done.returncode == 0
        found = {finding["check"]: finding for finding in findings}
        assert 0 < found["gpu"]["data"]["free"] <= found["gpu"]["data"]["total"]
        assert found["kernels"]["data"]["kernels"] == "triton"
        assert found["memory"]["data"]["kv_cache_tokens"] == 4096
        assert found["nixl"]["detail"].startswith("moved GPU memory")
        moves = [finding for finding in findings if finding["check"] == "transfer"]
        assert [move["status"] for move in moves] == ["ok"] * 4  # each way, pushed and pulled
        cluster.wait_idle()
