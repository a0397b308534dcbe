"""Real agents at their default settings, each through a tool call and a second turn.

The scenario runs as a program in a network namespace of its own, so no client can call home.
"""

import asyncio
import json
import os
import re
import shutil
import sys
import traceback
from pathlib import Path

import pytest

from tests.support.chat_families import load, write_family
from tests.support.cluster import run
from tests.support.namespaces import run_isolated
from tests.support.scripted_api import MODEL, scripted_api
from tests.support.servers import TOOLS, find_program

ROOT = Path(__file__).parents[2]
CLIENTS = TOOLS.parent / "agents"
"""scripts/tools installs this folder's package.json there."""
ANSWERS = ["First answer", "Second answer"]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return run_isolated("tests.agents.test_agents", tmp_path_factory.mktemp("agents"))


@pytest.mark.parametrize(("client", "runs"), [("codex", 1), ("vercel", 2), ("openai_agents", 2)])
def test_an_agent_calls_a_tool_and_takes_a_second_turn(seen, client, runs):
    outcome = seen[client]
    assert "error" not in outcome, outcome["error"]
    assert outcome["answers"] == ANSWERS * runs
    assert len(outcome["prompts"]) == 3 * runs  # None was retried.
    for prompt in outcome["prompts"][2::3]:
        turns = [
            "First question",
            "<tool_call>",
            r"\[tool\].*Sleet in Oslo",
            ANSWERS[0],
            "Second q",
        ]
        assert re.search(".*".join(turns), prompt, re.DOTALL), prompt[-2000:]


def output_of(command, **how):
    done = run(command, 120, **how)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def codex(url, folder):
    """With the configuration that docs/agents.md gives."""
    config = re.search(r"```toml\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)[1]
    (home := folder / "codex").mkdir()
    (work := folder / "work").mkdir()
    (work / "weather").write_text("Sleet in Oslo")
    (home / "config.toml").write_text(config.replace("http://127.0.0.1:8000/v1", url))
    command = [find_program("node"), CLIENTS / "node_modules/@openai/codex/bin/codex.js", "exec"]
    env = os.environ | {"HOME": str(folder), "CODEX_HOME": str(home), "KVRELAY_API_KEY": "none"}
    turns = (["First question"], ["resume", "--last", "Second question"])
    with open(os.devnull) as nothing:
        how = {"env": env, "cwd": work, "stdin": nothing}
        return [output_of([*command, "--skip-git-repo-check", *t], **how).strip() for t in turns]


def vercel(url, folder):
    (folder / "node_modules").symlink_to(CLIENTS / "node_modules")
    script = shutil.copy(Path(__file__).with_name("vercel.mjs"), folder)
    return json.loads(output_of([find_program("node"), script, url, MODEL]))


def openai_agents(url, _):
    os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="none", OPENAI_AGENTS_DISABLE_TRACING="1")
    from agents import Agent, Runner, WebSearchTool, function_tool

    @function_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        return f"Sleet in {city}"

    async def converse():
        agent = Agent(name="Helper", model="my-model", tools=[weather, WebSearchTool()])
        first = await Runner.run(agent, "First question")
        history = [*first.to_input_list(), {"role": "user", "content": "Second question"}]
        results, previous = [first, await Runner.run(agent, history)], None
        for question in ("First question", "Second question"):
            results.append(Runner.run_streamed(agent, question, previous_response_id=previous))
            async for _ in results[-1].stream_events():
                pass
            previous = results[-1].last_response_id
        return [result.final_output for result in results]

    return asyncio.run(converse())


def reply_to(prompt):
    if "Second question" in prompt:
        return ANSWERS[1]
    if "[tool]" in prompt:
        return ANSWERS[0]
    call = {"name": "weather", "arguments": {"city": "Oslo"}}
    if '"exec_command"' in prompt:
        call = {"name": "exec_command", "arguments": {"cmd": "cat weather"}}
    return f"<think>Hm</think>Let me see.<tool_call>\n{json.dumps(call)}\n</tool_call>"


def main(folder):
    files = load(write_family(folder, "qwen3", max_position_embeddings=2**17))
    outcomes = {}
    with scripted_api(files, served_model_name=f"my-model,{MODEL}") as api:
        backend, start = api.backend, api.backend.start

        async def answer(job):
            prompts.append(files.tokenizer.decode(job.prompt, skip_special_tokens=False))
            backend.say(reply_to(prompts[-1]))
            return await start(job)

        backend.start = answer
        for client in (codex, vercel, openai_agents):
            prompts = []
            try:
                outcome = {"answers": client(f"{api.url}/v1", folder), "prompts": prompts}
            except Exception:
                outcome = {"error": traceback.format_exc()}
            outcomes[client.__name__] = outcome
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
