"""A model with a recurrent state, behind a real proxy."""

import os
import signal

from tests.support.answers import SEEDED, arguments, ask, prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.cluster import serve

TOKENS = 1200


def test_a_chat_hits_and_outlives_its_decode_node():
    prompt = prompt_of(150)
    with serve(tiny_model("qwen3_next"), max_model_len=2048) as cluster:
        first = ask(cluster, prompt, max_tokens=60, salt="chat")
        assert first.sources == {"pushed": 149, "computed": 1}
        turn = prompt + first.tokens + prompt_of(30)
        second = ask(cluster, turn, salt="chat")
        assert second.sources == {"local": 192, "pushed": 47, "computed": 1}
        assert second.tokens == ask(cluster, turn).tokens

        decode = cluster.pid_of("decode-0")
        request = arguments(cluster, prompt, TOKENS, sampling=SEEDED)
        usage = {"include_usage": True}
        stream = cluster.client.completions.create(**request, stream=True, stream_options=usage)
        chunks = [next(stream)]
        os.kill(decode, signal.SIGKILL)
        chunks += stream
        tokens = [token for chunk in chunks for c in chunk.choices for token in c.token_ids or []]
        assert chunks[-1].kvrelay["failovers"] == 1
        assert tokens == ask(cluster, prompt, max_tokens=TOKENS, sampling=SEEDED).tokens
        cluster.wait_idle()
