"""`kvrelay bench serve`. Its keys, labels and defaults are those of `vllm bench serve`."""

import asyncio
import json
import re

import pytest
from typer.testing import CliRunner

from benchmarks.cli import app
from benchmarks.load.client import Sample
from benchmarks.load.generator import Run
from benchmarks.servers import free_port
from benchmarks.vllm_serve.figures import figures_of
from benchmarks.vllm_serve.options import parse
from benchmarks.vllm_serve.requests import sessions_of
from tests.support.fake_openai import fake_openai
from tests.support.scripted_api import MODEL, smollm_files


async def bench(fake, words):
    words = ["serve", "--base-url", fake.url, *words.split()]
    result = await asyncio.to_thread(CliRunner().invoke, app, words)
    assert result.exit_code == 0, result.stderr or result.exception
    return result


async def test_a_run_prints_vllms_table_and_saves_its_file(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
    async with fake_openai(fault="status", token_ids=False) as fake:
        result = await bench(
            fake,
            f"""--backend openai --model org/m --served_model_name fake --num-prompts=4 --top-p 0.5
            --max-concurrency 2 --goodput ttft:60000 e2el:60000 --metric-percentiles 50,99.9
            --save-result --result-dir {tmp_path} --metadata tp=1 who=me --header a=b c=d""",
        )
    body, headers = fake.bodies[0], fake.headers[0]
    assert len(body.pop("prompt").split()) == 1024
    assert body == {
        "model": "fake",
        "max_tokens": 128,
        "top_p": 0.5,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert (headers["Authorization"], headers["c"], len(fake.bodies)) == ("Bearer hunter2", "d", 4)
    rows = dict(re.findall(r"(?m)^(.*): +(\S+) *$", result.stdout))
    assert (rows["Successful requests"], rows["Total generated tokens"]) == ("2", "256")
    assert "2 of 4 requests failed" in result.stderr and "Mean E2EL (ms)" not in rows
    [file] = tmp_path.iterdir()
    assert re.fullmatch(r"openai-infqps-concurrency2-m-\d{8}-\d{6}\.json", file.name)
    saved = json.loads(file.read_text())
    assert rows["P99.9 TTFT (ms)"] == f"{saved['p99.9_ttft_ms']:.2f}"
    assert (saved["who"], saved["request_rate"], saved["failed"]) == ("me", "inf", 2)
    assert saved["request_goodput"] == saved["request_throughput"] and "itls" not in saved


async def test_a_seed_fixes_the_prompts_and_results_can_be_appended(tmp_path):
    words = f"""--backend openai-chat --num-prompts 1 --input-len 9 --output-len 3 --save-detailed
        --append-result --result-dir {tmp_path} --result-filename all.json --seed"""
    async with fake_openai() as fake:
        for seed in ("1", "1", "2 --num-warmups 1 --ready-check-timeout-sec 60"):
            await bench(fake, f"{words} {seed}")
    prompts = [body["messages"][0]["content"] for body in fake.bodies]
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3] == prompts[4]
    results = list(map(json.loads, (tmp_path / "all.json").read_text().split("\n")))
    assert [result["generated_texts"] for result in results] == [[" t0 t1 t2"]] * 3


def test_latency_counts_from_the_sending_and_percentiles_are_interpolated():
    samples = [
        Sample(session=0, sent=10, times=[11, 11.5], ended=11.5, output_tokens=3, prompt_tokens=5),
        Sample(session=1, sent=12, times=[15, 17], ended=17, output_tokens=2, prompt_tokens=5),
    ]
    args = parse(["--percentile-metrics", "ttft,tpot,itl,e2el,client_queue_time"])
    figures = figures_of(args, Run(samples, start=10, seconds=10), [0, 0], {"ttft": 2000})
    expected = {
        "mean_ttft_ms": 2000,
        "p99_ttft_ms": 2980,
        "std_ttft_ms": 1000,
        "mean_tpot_ms": 1125,
        "median_itl_ms": 1250,
        "mean_e2el_ms": 3250,
        "mean_client_queue_time_ms": 1000,
        "request_goodput": 0.1,
        "total_token_throughput": 1.5,
        "output_throughput": 0.5,
        "max_output_tokens_per_s": 3,
        "max_concurrent_requests": 1,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)


def requests(words):
    return sessions_of(parse(f"--model {MODEL} {words}".split()))


def test_arrivals_keep_to_the_rate_or_ramp_up():
    assert requests("--num-prompts 50 --request-rate 10")[-1].at == pytest.approx(5)
    assert {session.at for session in requests("")} == {0}
    ramp = "--ramp-up-strategy exponential --ramp-up-start-rps 1 --ramp-up-end-rps 4"
    assert [s.at for s in requests(f"--num-prompts 3 --burstiness inf {ramp}")] == [1, 1.5, 1.75]


def test_files_are_sampled_as_vllm_does(tmp_path):
    said = [
        ("Hi", "Too short a question"),
        ("What is a block?", "KV of some tokens."),
        ("a " * 2000, "b " * 9),
    ]
    chats = [
        {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}] * 2}
        for q, a in said
    ]
    (file := tmp_path / "chats.json").write_text(json.dumps(chats))
    sampled = requests(f"--dataset-name sharegpt --dataset-path {file} --num-prompts 3")
    answer = len(smollm_files().tokenizer.encode(said[1][1]))
    turns = [(turn.prompt, turn.output_tokens) for session in sampled for turn in session.turns]
    assert turns == [(said[1][0], answer)] * 3

    (file := tmp_path / "prompts.jsonl").write_text('{"prompt": "Why?", "output_tokens": 7}')
    custom = f"--dataset-name custom --dataset-path {file} --no-oversample"
    [[turn]] = [session.turns for session in requests(custom)]
    assert turn.prompt.endswith("Why?<|im_end|>\n<|im_start|>assistant\n")
    [[bare]] = [s.turns for s in requests(f"{custom} --skip-chat-template --custom-output-len -1")]
    assert (turn.output_tokens, bare.prompt, bare.output_tokens) == (256, "Why?", 7)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "No answer to GET /v1/models"),
        ("--model m --num-prompts 1", "Every request failed"),
        ("--profile --lora-modules a b", "not supported: --profile, --lora-modules."),
        ("--backend openai-embeddings", "invalid choice: 'openai-embeddings'"),
        ("--dataset-name sharegpt", "needs --dataset-path"),
        ("--request-rate 0", "--request-rate: expected a number above 0"),
        ("--ramp-up-strategy linear", "needs --ramp-up-start-rps"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(words, message):
    result = CliRunner().invoke(app, ["serve", "--port", str(free_port()), *words.split()])
    assert result.exit_code == 2
    assert message in result.stderr and result.stderr.count("\n") == 1
