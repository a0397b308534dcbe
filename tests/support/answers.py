"""Completions through the `openai` client, reduced to their tokens and their account."""

import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

GREEDY = {"temperature": 0}
SEEDED = {"temperature": 1.0, "top_p": 0.9, "seed": 7}


class Answer(NamedTuple):
    tokens: list
    account: dict
    cached: int

    @property
    def sources(self):
        return {name: count for name, count in self.account["prompt_tokens"].items() if count}


def prompt_of(length, seed=0):
    pick = random.Random(f"{length}/{seed}")
    return [pick.randrange(3, 500) for _ in range(length)]


def arguments(server, prompt, max_tokens=12, salt=None, sampling=GREEDY):
    """Without a salt, it gets one of its own, so that nothing is cached."""
    extras = {"ignore_eos": True, "return_token_ids": True, "cache_salt": salt or uuid.uuid4().hex}
    request = {"model": server.model, "prompt": prompt, "max_tokens": max_tokens}
    return request | sampling | {"extra_body": extras}


def ask(server, prompt, **how):
    response = server.client.completions.create(**arguments(server, prompt, **how))
    assert sum(response.kvrelay["prompt_tokens"].values()) == len(prompt)
    cached = response.usage.prompt_tokens_details.cached_tokens
    return Answer(response.choices[0].token_ids, response.kvrelay, cached)


def ask_at_once(server, prompts, **how):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: ask(server, prompt, **how), prompts))
