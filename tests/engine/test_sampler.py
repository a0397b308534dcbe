import json
import re
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from api.grammars import requested_grammar
from api.requests.options import Options
from engine.errors import SamplingError
from engine.sampling.sampler import LEAST_LOGPROB, Sampler, prompt_logprobs
from protocol.jobs import Choice, Grammar, Sampling, Token
from tests.support.cluster import is_alive, wait_until
from tests.support.costly import chain_of_definitions

END = 2
TOKENIZER_SIZE = 49152
VOCAB = TOKENIZER_SIZE + 100
NOISE = torch.randn(VOCAB + 5000, generator=torch.Generator().manual_seed(0)) * 3
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
JSON = requested_grammar(Options(guided_json=SCHEMA), None, pytest.fail)


@pytest.fixture(scope="module")
def tokenizer_path():
    return Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))


@pytest.fixture(scope="module")
def tokenizer(tokenizer_path):
    return Tokenizer.from_file(str(tokenizer_path))


@pytest.fixture(scope="module")
def sampler(tokenizer_path):
    sampler = Sampler(VOCAB, tokenizer_path.read_text(), [END])
    yield sampler
    sampler.close()


def request(**options):
    return Sampling(**{"seed": 1, "max_tokens": 200, "stop_token_ids": [END], **options})


def noise(output):
    """A stand-in model, whose logits depend on the output so far."""
    start = hash(tuple(output)) % 5000
    return NOISE[start : start + VOCAB].clone()


def favouring(scores):
    logits = torch.full((VOCAB,), -50.0)
    logits[list(scores)] = torch.tensor([float(score) for score in scores.values()])
    return lambda output: logits.clone()


def settle(result):
    return result.result(60) if isinstance(result, Future) else result


def generate(sampler, sampling, model=noise, output=(), prompt=(5, 6), index=0):
    output, tokens = list(output), []
    with closing(sampler.open(sampling, Choice(index, list(output)), list(prompt))) as state:
        while not (tokens and tokens[-1].finish):
            tokens.append(settle(sampler.sample([state], model(output)[None])[0]))
            output.append(tokens[-1].id)
    return tokens


def ids(tokens):
    return [token.id for token in tokens]


def test_greedy_takes_the_lowest_of_the_best_ids_until_max_tokens(sampler):
    tokens = generate(sampler, request(temperature=0, max_tokens=2), favouring({9: 1, 7: 1}))
    assert tokens == [Token(0, 7), Token(0, 7, "length")]


@pytest.mark.parametrize("temperature", [0, 1])
def test_min_tokens_holds_back_every_stop_token_and_stop_outranks_length(sampler, temperature):
    sampling = request(
        temperature=temperature, min_tokens=2, max_tokens=3, stop_token_ids=[END, 8, 10**9]
    )
    tokens = generate(sampler, sampling, favouring({8: 90, END: 60, 7: 30}))
    assert tokens == [Token(0, 7), Token(0, 7), Token(0, 8, "stop")]


def test_an_end_token_that_is_no_stop_token_does_not_stop(sampler):
    tokens = generate(sampler, request(max_tokens=2, stop_token_ids=[]), favouring({END: 9}))
    assert tokens == [Token(0, END), Token(0, END, "length")]


@pytest.mark.parametrize(
    ("options", "scores", "expected"),
    [
        ({"presence_penalty": 1.5}, {5: 3, 7: 2, 8: 1}, [5, 7, 5, 5, 5]),
        ({"frequency_penalty": 0.8}, {5: 3, 7: 2, 8: 1}, [5, 5, 7, 5, 7]),
        ({"frequency_penalty": -2.0}, {5: 1, 7: 2}, [7] * 5),
        ({"repetition_penalty": 2.0}, {5: 3, 7: 2, 8: 1.6}, [7, 8, 5, 5, 5]),
        ({"repetition_penalty": 2.0}, {5: -1, 7: -1.5}, [7, 5, 5, 5, 5]),
        ({"logit_bias": {5: -100.0, 8: 1.5}}, {5: 3, 7: 2, 8: 1}, [8] * 5),
        ({"logit_bias": {5: 2.0}, "repetition_penalty": 2.0}, {5: 2, 7: 2.5}, [7, 5, 5, 5, 5]),
    ],
)
def test_penalties_and_bias_with_token_5_in_the_prompt(sampler, options, scores, expected):
    sampling = request(temperature=0, max_tokens=5, **options)
    assert ids(generate(sampler, sampling, favouring(scores))) == expected


def test_opening_a_choice_does_not_read_its_prompt(sampler):
    """A node opens all of a request's choices at once, on its event loop."""
    prompt = [5]
    state = sampler.open(request(temperature=0, repetition_penalty=2.0), Choice(0), prompt)
    prompt[0] = 7
    assert sampler.sample([state], favouring({5: 2, 7: 3})([])[None]) == [Token(0, 5)]


def test_seeds_choices_and_positions_each_draw_afresh(sampler):
    def run(seed, index):
        flat = favouring({7: -50})
        return ids(generate(sampler, request(seed=seed, max_tokens=4), flat, index=index))

    assert run(1, 0) == run(1, 0)
    assert len({*run(1, 0), *run(2**64 - 1, 0), *run(1, 1)}) == 12


MIXED = [
    request(max_tokens=12, temperature=0, logprobs=2),
    request(max_tokens=12, top_p=0.9, min_tokens=6, logit_bias={END: 12.0}),
    request(max_tokens=12, top_k=3, presence_penalty=1.0, frequency_penalty=0.3,
            repetition_penalty=1.3, logit_bias={5: 30.0, 7: 26.0, 8: 26.0}),
    request(max_tokens=12, grammar=JSON, min_p=0.01, logprobs=0),
    request(max_tokens=12, grammar=Grammar("regex", "[α-ω]{3}😀")),  # noqa: RUF001
]  # fmt: skip


@pytest.mark.parametrize("sampling", MIXED)
def test_a_choice_resumes_exactly_from_any_token(sampler, sampling):
    whole = generate(sampler, sampling)
    for cut in range(1, len(whole)):
        assert generate(sampler, sampling, output=ids(whole[:cut])) == whole[cut:]


def test_a_row_does_not_depend_on_its_batch(sampler):
    states = [sampler.open(sampling, Choice(0), [5, 6]) for sampling in MIXED]
    outputs = [[] for _ in MIXED]
    while live := [i for i, out in enumerate(outputs) if not (out and out[-1].finish)]:
        logits = torch.stack([noise(ids(outputs[i])) for i in live])
        for i, result in zip(live, sampler.sample([states[i] for i in live], logits), strict=True):
            outputs[i].append(settle(result))
    assert outputs == [generate(sampler, sampling) for sampling in MIXED]


def test_logprobs_are_the_models_own_whatever_shaped_the_draw(sampler):
    sampling = request(max_tokens=1, temperature=0.3, logit_bias={77: 100.0}, logprobs=5)
    (token,) = generate(sampler, sampling)
    expected = noise([]).double().log_softmax(0)
    assert token.id == 77
    assert token.logprob.value == pytest.approx(expected[77].item(), abs=1e-5)
    assert [other for other, _ in token.logprob.top] == expected.topk(5).indices.tolist()
    assert [v for _, v in token.logprob.top] == pytest.approx(expected.topk(5)[0].tolist(), 1e-5)
    [scored] = prompt_logprobs(noise([])[None], [77], 5)
    assert (scored.value, scored.top) == (token.logprob.value, token.logprob.top)
    assert scored.rank == 1 + noise([]).argsort(descending=True).tolist().index(77) > 5


@pytest.mark.parametrize("temperature", [0, 2])
def test_only_allowed_tokens_are_drawn(sampler, temperature):
    sampling = request(temperature=temperature, allowed_token_ids=[7, 8, 9], logit_bias={5: 100.0})
    assert set(ids(generate(sampler, sampling))) <= {7, 8, 9}


def test_a_bad_word_is_never_completed_even_by_a_choice_that_resumes_inside_it(sampler):
    sampling = request(temperature=0, max_tokens=7, bad_words=[[6], [7, 7, 7], [5, 7], [7, 8, 7]])
    model = favouring({6: 4, 7: 3, 8: 2, 9: 1})
    # Only the output counts, so the prompt's last token starts no word.
    whole = ids(generate(sampler, sampling, model, prompt=[5]))
    assert whole == [7, 7, 8, 8, 7, 7, 8]
    for cut in range(1, 7):
        assert ids(generate(sampler, sampling, model, whole[:cut])) == whole[cut:]


def test_restrictions_and_a_grammar_hold_together(sampler, tokenizer):
    a, b, c = (tokenizer.token_to_id(letter) for letter in "abc")
    limits = {"allowed_token_ids": [a, b, END], "bad_words": [[a, a]]}
    sampling = request(temperature=0, grammar=Grammar("regex", "[abc]{3}"), **limits)
    assert ids(generate(sampler, sampling, favouring({c: 3, a: 2, b: 1}))) == [a, b, a, END]


def test_named_tokens_take_the_place_of_the_likeliest(sampler):
    sampling = request(max_tokens=1, temperature=0, logprobs=3, logprob_token_ids=[5, 9])
    [token] = generate(sampler, sampling, favouring({7: 2, 8: 1, 9: 0}))
    assert [other for other, _ in token.logprob.top] == [7, 9, 5]
    assert [v - token.logprob.value for _, v in token.logprob.top] == pytest.approx([0, -2, -52])


def test_logprobs_stay_finite():
    logits = torch.tensor([[-torch.inf, 0.0], [torch.nan, 0.0]])
    first, second = prompt_logprobs(logits, [0, 1], 20)
    assert (first.value, first.top) == (LEAST_LOGPROB, [(1, 0.0), (0, LEAST_LOGPROB)])
    assert second.value == LEAST_LOGPROB


@pytest.mark.parametrize(
    ("options", "scores", "cause"),
    [
        ({}, {7: torch.nan}, "not finite"),
        ({"temperature": 0}, {7: torch.inf}, "not finite"),
        ({"logit_bias": {VOCAB: 1.0}}, {7: 1}, "logit_bias"),
        ({"allowed_token_ids": [7], "bad_words": [[7]]}, {7: 1}, "bad_words rule out"),
        ({"repetition_penalty": 1e-60}, {5: 1}, "penalties"),
        ({"min_tokens": 1, "stop_token_ids": list(range(VOCAB))}, {7: 1}, "every token"),
        ({"grammar": Grammar("regex", "(")}, {7: 1}, "regex grammar is not valid"),
        ({"grammar": Grammar("lark", "start: missing")}, {7: 1}, "missing"),
        ({"grammar": Grammar("choice", "[]")}, {7: 1}, "at least one string"),
        ({"grammar": Grammar("json_schema", "{")}, {7: 1}, "not valid"),
        ({"grammar": Grammar("json_schema", '{"type": "thing"}')}, {7: 1}, "thing"),
    ],
)
def test_a_faulty_row_fails_alone_and_names_the_cause(sampler, options, scores, cause):
    states = [sampler.open(s, Choice(0), [5]) for s in (request(**options), request())]
    logits = torch.stack([favouring(scores)([]), favouring({9: 9})([])])
    bad, good = sampler.sample(states, logits)
    assert good == Token(0, 9)
    with pytest.raises(SamplingError, match=cause):
        bad.result(60)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (Grammar("regex", r"[0-9]{3}/[a-c]{2}"), r"[0-9]{3}/[a-c]{2}"),
        (Grammar("choice", json.dumps(['a "b"|\n', "😀é"])), 'a "b"\\|\n|😀é'),
        (Grammar("lark", 'start: "(" /[xy]/ ")"'), r"\([xy]\)"),
    ],
)
@pytest.mark.parametrize("temperature", [0, 1])
def test_the_text_matches_its_grammar_and_an_end_token_follows(
    sampler, tokenizer, grammar, pattern, temperature
):
    for seed in range(4):
        *text, last = generate(
            sampler, request(grammar=grammar, seed=seed, temperature=temperature)
        )
        assert re.fullmatch(pattern, tokenizer.decode(ids(text)))
        assert last == Token(0, END, "stop")


@pytest.mark.parametrize(
    ("guidance", "one_line"),
    [({}, True), ({"lenient": True}, True), ({"whitespace_flexible": True}, False)],
)
def test_json_is_one_line_although_the_model_prefers_blanks_and_tokens_without_text(
    sampler, tokenizer, guidance, one_line
):
    blanks = {tokenizer.encode(blank).ids[0]: 50.0 for blank in (" ", "\n", "\t")}
    bias = blanks | {TOKENIZER_SIZE + 1: 100.0}
    schema = SCHEMA | ({"x-guidance": guidance} if guidance else {})
    grammar = requested_grammar(Options(guided_json=schema), None, pytest.fail)
    tokens = generate(sampler, request(grammar=grammar, logit_bias=bias, max_tokens=500))
    assert tokens[-1].finish == "stop"
    assert max(ids(tokens)) < TOKENIZER_SIZE
    text = tokenizer.decode(ids(tokens))
    assert list(json.loads(text)) == ["name", "ok"]
    assert (text == json.dumps(json.loads(text), ensure_ascii=False)) == one_line


@pytest.mark.parametrize(
    ("options", "length"),
    [({}, 1), ({"min_tokens": 3}, 3), ({"min_tokens": 50}, 5), ({"stop_token_ids": []}, 5)],
)
def test_min_tokens_and_ignore_eos_go_as_far_as_the_grammar_can(
    sampler, tokenizer, options, length
):
    sampling = request(grammar=Grammar("regex", "[0-9]{1,5}"), **options)
    *text, last = generate(sampler, sampling, favouring({END: 50}))
    assert len(tokenizer.decode(ids(text))) == length
    assert last == Token(0, END, "stop")


def test_an_output_that_breaks_the_grammar_cannot_be_resumed(sampler, tokenizer):
    with pytest.raises(SamplingError, match="resume"):
        generate(sampler, request(grammar=JSON), output=tokenizer.encode("hello").ids)


def workers(sampler):
    server = psutil.Process(sampler._grammars.sandbox._server[0].pid)
    return [child for child in server.children() if is_alive(child.pid)]


def first_error(sampler, sampling):
    with pytest.raises(SamplingError) as caught:
        generate(sampler, sampling)
    return caught.value


def test_a_late_mask_delays_only_its_own_row_and_not_its_token(sampler):
    sampling = request(grammar=JSON)
    expected = generate(sampler, sampling)
    late, prompt, free = (sampler.open(s, Choice(0), [5]) for s in (sampling, sampling, request()))
    assert settle(sampler.sample([late], noise([])[None])[0]) == expected[0]
    late.masker.collect(60)
    late.mask.result(60)
    with ExitStack() as stack:
        for worker in workers(sampler):
            worker.suspend()
            stack.callback(worker.resume)
        sampler._grammars.sandbox._idle, idle = [], sampler._grammars.sandbox._idle
        assert sampler.sample([late], noise(ids(expected[:1]))[None]) == [expected[1]]
        logits = torch.stack([noise(ids(expected[:2])), noise([]), noise([])])
        waiting, other, ready = sampler.sample([late, prompt, free], logits)
        logits.fill_(torch.nan)
        assert isinstance(ready, Token) and settle(other) == expected[0]
        assert not waiting.done()
    assert waiting.result(60) == expected[2]
    for each in (*idle, late, prompt):
        each.close()


def test_a_requests_choices_share_one_worker_and_get_the_tokens_that_they_would_alone(sampler):
    sampling = request(grammar=JSON, max_tokens=12)
    alone = [generate(sampler, sampling, index=index) for index in range(8)]
    states = [sampler.open(sampling, Choice(index), [5, 6], "request") for index in range(8)]
    assert len({state.masker for state in states}) == 1
    outputs = [[] for _ in states]
    while live := [i for i, out in enumerate(outputs) if not (out and out[-1].finish)]:
        logits = torch.stack([noise(ids(outputs[i])) for i in live])
        for i, result in zip(live, sampler.sample([states[i] for i in live], logits), strict=True):
            outputs[i].append(settle(result))
            if outputs[i][-1].finish:
                states[i].close()
    assert outputs == alone


@pytest.mark.parametrize("stops_before_the_draw", [False, True])
def test_a_choice_that_is_stopped_part_way_does_not_fail_the_others(sampler, stops_before_the_draw):
    sampling = request(grammar=Grammar("regex", "1[a-z]{300}"))
    expected = generate(sampler, sampling)[:4]
    kept, stopped = (sampler.open(sampling, Choice(index), [5, 6], "two") for index in range(2))
    settle(sampler.sample([stopped], noise([])[None])[0])
    stopped.masker.collect(60)
    stopped.mask.result(60)
    if stops_before_the_draw:  # A stop string's abort comes while a step is under way.
        stopped.close()
    stopped.next_token(noise([]).numpy())
    stopped.close()
    tokens = []
    with closing(kept):
        for _ in expected:
            tokens.append(settle(sampler.sample([kept], noise(ids(tokens))[None])[0]))
    assert tokens == expected


@pytest.mark.parametrize(
    ("grammar", "limit"),
    [
        (Grammar("regex", "a?" * 20_000), "limit of .* (s of processor time|MiB of memory)"),
        (Grammar("regex", "((a{1000}){1000}){1000}"), "limit of|too many expressions"),
        (Grammar("json_schema", json.dumps(chain_of_definitions(5000))), "limit of the stack"),
    ],
    ids=["optionals", "repeats", "chain"],
)
def test_a_grammar_that_passes_a_limit_fails_alone_and_names_it(sampler, grammar, limit):
    expected = generate(sampler, request(grammar=JSON))
    error = first_error(sampler, request(grammar=grammar))
    assert error.status == 400 and re.search(limit, str(error))
    assert generate(sampler, request(grammar=JSON)) == expected


def test_masks_that_are_each_slow_use_up_one_allowance(sampler):
    # Each token of this ambiguous grammar costs more than the one before, and none costs much.
    grammar = Grammar("lark", 'start: s "!"\ns: s s | /[a-z]/')
    error = first_error(sampler, request(grammar=grammar, max_tokens=5000, logit_bias={17: -100.0}))
    assert "beyond 25 ms for each token" in str(error)


def test_the_work_on_a_grammar_stops_when_its_last_choice_is_closed(sampler):
    generate(sampler, request(grammar=JSON))
    states = [sampler.open(request(grammar=JSON), Choice(i), [5], "left") for i in range(2)]
    frozen = workers(sampler)
    for worker in frozen:  # so that the one which is taken cannot finish by itself
        worker.suspend()
    mask = states[0].request_mask()
    wait_until(lambda: states[0].masker._worker)
    for state in states:
        assert all(is_alive(worker.pid) for worker in frozen)
        state.close()
    wait_until(lambda: sum(not is_alive(worker.pid) for worker in frozen) == 1, 20)
    assert mask.cancelled()
    for worker in workers(sampler):
        worker.resume()


def test_a_tokenizer_that_cannot_be_indexed_fails_only_grammars():
    sampler = Sampler(VOCAB, "{}", [END])
    assert len(generate(sampler, request(max_tokens=2))) == 2
    assert "structured output" in str(first_error(sampler, request(grammar=JSON)))
    sampler.close()
