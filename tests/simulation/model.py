"""A model whose every value is a hash of its state and the KV that it attends to, and its sampler.

So one stale, misplaced or damaged slot changes every later token.
"""

import asyncio
from concurrent.futures import Future

from engine.parcels import layer_places
from engine.sampling.sampler import Drawing
from engine.sampling.verification import verify_in_turn
from protocol.jobs import Logprob, Token

VOCAB = 50_000


def embed(tokens, position):
    return [hash(pair) for pair in enumerate(tokens, position)]


def through_layer(hidden, window, heads):
    """One number is a token's hidden state. `heads` has each KV head's values for the earlier
    tokens, and gets those of these tokens."""
    result = []
    for state in hidden:
        for index, values in enumerate(heads):
            values.append(state + index)
        for values in heads:
            state = hash((state, *(values[-window:] if window else values)))
        result.append(state)
    return result


def through_state(hidden, heads):
    """`heads` has each KV head's share of the state, as one number for each of its blocks."""
    result = []
    for value in hidden:
        for index, state in enumerate(heads):
            value = hash((value, index, *state))
            state[:] = range(value, value + len(state))
        result.append(value)
    return result


def forward(tokens, position, layers, state):
    """The logits after each token, as one number. `layers` has (window, heads) for each layer."""
    hidden = through_state(embed(tokens, position), state)
    for window, heads in layers:
        hidden = through_layer(hidden, window, heads)
    return hidden


class Choosing:
    def __init__(self, sampling, index, position, guess=None):
        self.sampling, self.index, self.position = sampling, index, position
        self._guess = guess
        self.masker = sampling.grammar

    def forced(self):
        return self._guess(self.sampling.seed, self.index, self.position, 3)

    def request_mask(self):
        return None

    def close(self):
        pass

    def next_token(self, logits):
        sampling = self.sampling
        number = hash((logits, sampling.seed, self.index, self.position))
        # With a small `top_k` an answer repeats itself, and only its logprobs show every fault.
        token, logprob = number % (sampling.top_k or VOCAB), Logprob(float(number % VOCAB), [])
        self.position += 1
        finish = "length" if self.position >= sampling.max_tokens else None
        finish = "stop" if token in sampling.stop_token_ids else finish
        return Token(self.index, token, finish, logprob if sampling.top_k else None)


def scores_of(logits, following, top):
    return [Logprob(float(hash(pair) % VOCAB), []) for pair in zip(logits, following, strict=True)]


def right_answer(layout, job):
    """Each choice's tokens and the prompt's scores, with no cache, blocks or scheduler."""
    windows = [layout.groups[group].window for group, _ in layer_places(layout)]
    prompt = [(window, [[] for _ in range(layout.kv_heads)]) for window in windows]
    state = [[0] * layout.state_blocks for _ in range(layout.kv_heads) if layout.state_blocks]
    logits = forward(job.prompt, 0, prompt, state)
    answers = {}
    for choice in job.choices:
        seen = [(window, [list(values) for values in heads]) for window, heads in prompt]
        own, choosing = [list(share) for share in state], Choosing(job.sampling, choice.index, 0)
        tokens = answers[choice.index] = [choosing.next_token(logits[-1])]
        while not tokens[-1].finish:
            [last] = forward([tokens[-1].id], len(job.prompt) + len(tokens) - 1, seen, own)
            tokens.append(choosing.next_token(last))
    scored = job.sampling.prompt_logprobs is not None
    return answers, scores_of(logits[:-1], job.prompt[1:], 0) if scored else None


class Logits(list):
    def __getitem__(self, rows):
        get = super().__getitem__
        return [get(row) for row in rows] if isinstance(rows, list) else get(rows)


class Sampler:
    """With a grammar, some tokens come after their step has ended."""

    def __init__(self, world, on_device):
        self._world, self.on_device = world, on_device
        self.last = []
        """The tokens of the last step, which a device feeds to the next one by itself."""

    def open(self, sampling, choice, prompt, group):
        return Choosing(sampling, choice.index, len(choice.output), self._world.guess)

    def sample(self, states, logits, patience=0):
        tokens = [state.next_token(row) for state, row in zip(states, logits, strict=True)]
        self.last = [token.id for token in tokens]
        return [
            self._late(token) if state.sampling.grammar and self._world.chance(0.5) else token
            for state, token in zip(states, tokens, strict=True)
        ]

    def start(self, states, logits, idle):
        outcomes = self.sample(states, logits)
        in_time = (row for row, outcome in enumerate(outcomes) if isinstance(outcome, Token))
        masked = [row for row in in_time if states[row].sampling.grammar]
        return Drawing(self.last, lambda: outcomes, masked)

    def verify(self, states, logits, drafts, patience):
        runs = verify_in_turn(self.sample, states, logits.__getitem__, drafts, patience)
        self.last = None
        return lambda: runs

    def await_forced(self, states, patience):
        pass

    def _late(self, token):
        future = Future()
        asyncio.get_running_loop().call_later(
            self._world.delay(), lambda: future.cancelled() or future.set_result(token)
        )
        return future
