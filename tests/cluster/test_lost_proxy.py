"""A background response outlives a proxy that is killed, with a real node and a real Valkey."""

from itertools import islice

from tests.support.checkpoints import tiny_model
from tests.support.cluster import service, wait_until
from tests.support.response_streams import ROUTE, begin, comparable, resume
from tests.support.servers import Valkey

REQUEST = {"seed": 7, "max_output_tokens": 400, "ignore_eos": True, "top_logprobs": 1}


def test_another_proxy_gives_the_events_that_a_killed_one_would_have(tmp_path):
    model = tiny_model()
    with Valkey(tmp_path) as valkey:
        options = {"wait": False, "response_store": valkey.url, "peer_timeout": 2}
        with (
            service("proxy", model, **options) as doomed,
            service("proxy", model, **options) as other,
            service("decode", model, proxy=f"{doomed.url},{other.url}"),
        ):
            doomed.wait_healthy()
            other.wait_healthy()
            expected = comparable(list(begin(other.http, **REQUEST, cache_salt="another")))

            body = REQUEST | {"input": "Hi", "background": True, "cache_salt": "polled"}
            polled = doomed.http.post(ROUTE, json=body).json()["id"]
            stream = begin(doomed.http, **REQUEST)
            seen = list(islice(stream, 20))
            doomed.process.kill()
            stream.close()

            seen += resume(other.http, seen[0]["response"]["id"], seen[-1]["sequence_number"])
            assert comparable(seen) == expected
            assert seen[-1]["kvrelay"]["failovers"] == 1

            def ended():
                response = other.http.get(f"{ROUTE}/{polled}").json()
                return response["status"] != "in_progress" and response

            response = wait_until(ended)
            assert response["output"][0]["content"] == seen[-1]["response"]["output"][0]["content"]
            assert response["kvrelay"]["failovers"] == 1
            other.wait_idle()
