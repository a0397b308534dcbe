"""The device's sampler against the host's, which defines the draws."""

import math
import random
from concurrent.futures import Future

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from engine.sampling import device_draws
from engine.sampling.device_batch import DeviceChoice
from engine.sampling.device_sampler import DeviceSampler
from engine.sampling.grammar import Mask
from engine.sampling.sampler import Sampler
from engine.streams import Stream
from protocol.jobs import Choice, Grammar, Sampling
from tests.support.checkpoints import tiny_model
from tests.support.each_device import on_each_device

VOCAB = 512
OPTIONS = {
    "temperature": [0, 0.3, 1, 1.7],
    "top_k": [0, 0, 1, 7, 10**6],
    "top_p": [1, 1, 0.9, 0.2, 1e-9],
    "min_p": [0, 0, 0.05, 1],
    "presence_penalty": [0, 0, 1.5],
    "frequency_penalty": [0, 0, -0.5],
    "repetition_penalty": [1, 1, 2],
    "logit_bias": [{}, {}, {3: 9.0, 40: -100.0}],
    "stop_token_ids": [[], [3, 4], [10**6]],
    "min_tokens": [0, 6],
    "logprobs": [None, 0, 3],
}


@pytest.fixture(scope="module")
def samplers():
    tokenizer = (tiny_model() / "tokenizer.json").read_text()
    pair = [kind(VOCAB, tokenizer, [2]) for kind in (Sampler, DeviceSampler)]
    yield pair
    for sampler in pair:
        sampler.close()


def random_choices(count):
    pick = random.Random(count)
    for seed in range(count):
        options = {name: pick.choice(values) for name, values in OPTIONS.items()}
        choice = Choice(pick.randrange(3), pick.choices(range(20), k=pick.choice([0, 3])))
        yield Sampling(seed=seed, max_tokens=10, **options), choice, pick.choices(range(20), k=5)


def settled(outcome):
    if isinstance(outcome, Future):
        return str(outcome.exception(60)) if outcome.exception(60) else outcome.result()
    return outcome


def wait_for(device):
    if device == "cuda":
        torch.cuda.synchronize()


@on_each_device
@pytest.mark.parametrize("count", [1, 150])
def test_draws_enqueued_before_any_is_read_are_those_of_the_host(samplers, device, count):
    host, ours = samplers
    states = [[sampler.open(*how) for how in random_choices(count)] for sampler in samplers]
    steps = 3 * torch.randn(10, count, VOCAB, generator=torch.Generator().manual_seed(0))
    steps[:, :, :20] += 4  # so that tokens repeat, and stop
    steps[::2] = steps[::2].round()  # ties
    drawings = [ours.start(states[1], logits.clone().to(device)) for logits in steps]
    wait_for(device)
    live, ends = set(range(count)), []
    for logits, drawing in zip(steps, drawings, strict=True):
        wanted, found = host.sample(states[0], logits), drawing.read()
        assert drawing.tokens.tolist() == [token.id for token in found]
        for row in sorted(live):
            a, b = wanted[row], found[row]
            assert (b.choice, b.id, b.finish) == (a.choice, a.id, a.finish)
            assert (a.logprob is None) == (b.logprob is None)
            if a.logprob:
                values = [[t.logprob.value, *(v for _, v in t.logprob.top)] for t in (a, b)]
                assert values[1] == pytest.approx(values[0], abs=1e-4)
            if a.finish:
                live.remove(row)
                ends.append(a.finish)
    assert not live and (count == 1 or set(ends) == {"stop", "length"})


@on_each_device
def test_bad_rows_fail_alone_and_constraints_are_followed_beside_them(samplers, device):
    logits = torch.randn(7, VOCAB, generator=torch.Generator().manual_seed(1))
    logits[0, 7], logits[1, 9] = math.nan, math.inf
    options = [
        {"top_p": 0.5},
        {"temperature": 0},
        {"min_tokens": 1, "stop_token_ids": list(range(VOCAB))},
        {"grammar": Grammar(kind="regex", text="[ab]+")},
        {"allowed_token_ids": [11]},
        {"bad_words": [[token] for token in range(VOCAB) if token != 12]},
        {},
    ]
    host, ours = samplers
    states = [
        [sampler.open(Sampling(seed=5, max_tokens=4, **how), Choice(0), [1]) for how in options]
        for sampler in samplers
    ]
    drawing = ours.start(states[1], logits.clone().to(device))
    wait_for(device)
    found = list(map(settled, drawing.read()))
    assert found == list(map(settled, host.sample(states[0], logits)))
    assert [isinstance(outcome, str) for outcome in found] == [True] * 3 + [False] * 4
    assert [found[4].id, found[5].id] == [11, 12]
    assert all(0 <= token < VOCAB for token in drawing.tokens.tolist())


@on_each_device
def test_drafts_are_verified_as_on_the_host_and_the_next_draw_follows_them(samplers, device):
    count, (host, ours) = 40, samplers
    logits = 3 * torch.randn(count, 6, VOCAB, generator=torch.Generator().manual_seed(0))
    logits[:, :, :20] += 6
    plain = [host.open(*how) for how in random_choices(count)]
    right = list(zip(*(host.sample(plain, step.clone()) for step in logits.unbind(1)), strict=True))
    # Choice c has four drafts, of which number c % 5 is wrong. Half are made on the device.
    drafts = [[t.id ^ (at == c % 5) for at, t in enumerate(right[c][:4])] for c in range(count)]
    drafts[::2] = torch.tensor(drafts[::2], device=device)
    states = [ours.open(*how) for how in random_choices(count)]
    read = ours.verify(states, logits[:, :5].flatten(0, 1).to(device), drafts, 0.0)
    wait_for(device)
    runs = read()
    drawing = ours.start(states, logits[range(count), list(map(len, runs))].to(device))
    wait_for(device)
    for c, (run, following) in enumerate(zip(runs, drawing.read(), strict=True)):
        assert len(run) == 1 + c % 5 or (run[-1].finish and len(run) < 1 + c % 5)
        found = [(token.id, token.finish) for token in run + [following] * (not run[-1].finish)]
        assert found == [(token.id, token.finish) for token in right[c][: len(found)]]


@pytest.mark.gpu
def test_enqueuing_draws_never_waits_for_the_gpu(samplers):
    states = [samplers[1].open(*how) for how in random_choices(100)]
    stream = Stream(torch.device("cuda", 0))
    stream.enter()
    logits = torch.randn(len(states), VOCAB, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        samplers[1].verify(states[:20], logits.clone(), [[1, 2, 3, 4]] * 20, 0.0)
        drawing = samplers[1].start(states, logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.set_stream(torch.cuda.default_stream())
    stream.finish()
    assert [token.id for token in drawing.read()] == drawing.tokens.tolist()


def test_rows_beyond_the_working_space_are_drawn_in_parts(monkeypatch):
    scores = torch.randn(7, 50, generator=torch.Generator().manual_seed(0))
    rest = [Sampling(seed=0, max_tokens=1, top_p=0.9)] * 7, [row / 7 for row in range(7)]
    whole, sort, sizes = device_draws.draw(scores, *rest), device_draws._likeliest, []
    monkeypatch.setattr(device_draws, "ROWS_AT_ONCE", 3)
    monkeypatch.setattr(device_draws, "_likeliest", lambda *a: sizes.append(len(a[0])) or sort(*a))
    assert torch.equal(device_draws.draw(scores, *rest), whole) and sizes == [3, 3, 1]


@on_each_device
@pytest.mark.parametrize("idle", [0, 60])
def test_rows_under_a_grammar_are_drawn_on_the_device_as_on_the_host(samplers, device, idle):
    host, ours = samplers
    grammar = Grammar(kind="regex", text="[a-k ]{3,7}")
    hows = [
        (replace(sampling, grammar=grammar), Choice(choice.index), prompt, "one request")
        for sampling, choice, prompt in random_choices(12)
    ]
    pairs = [(host.open(*how), ours.open(*how)) for how in hows]
    assert all(isinstance(choice, DeviceChoice) for _, choice in pairs)
    noise, ends = torch.Generator().manual_seed(0), []
    while pairs:
        logits = 3 * torch.randn(len(pairs), VOCAB, generator=noise)
        drawing = ours.start([choice for _, choice in pairs], logits.clone().to(device), idle)
        wait_for(device)
        found = list(map(settled, drawing.read()))
        wanted = list(map(settled, host.sample([state for state, _ in pairs], logits)))
        assert [(t.id, t.finish) for t in found] == [(t.id, t.finish) for t in wanted]
        assert all(drawing.tokens[row] == found[row].id for row in drawing.masked)
        ends += [token.finish for token in found if token.finish]
        pairs = [pair for pair, token in zip(pairs, found, strict=True) if not token.finish]
    assert ends == ["stop"] * 12


@pytest.mark.parametrize("vocab_size", [13, 16, 30])
@pytest.mark.parametrize("barred", [[], [1], [0, 2, -1, 99], [0, 2, 9, 15]])
def test_a_mask_s_bits_for_the_device_are_those_that_the_host_uses(vocab_size, barred):
    mask = Mask(bytes([0b101, 0b1000_0010]), [])
    packed = np.frombuffer(mask.packed(vocab_size, barred), np.uint8)
    assert len(packed) == -(-vocab_size // 8)
    bits = np.unpackbits(packed, bitorder="little")[:vocab_size]
    assert np.array_equal(bits, mask.allowed(vocab_size, barred))
