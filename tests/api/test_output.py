import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from api.model.vocabulary import Vocabulary
from api.replies.markers import Markers
from api.replies.output import Output, TextRules
from api.replies.parser import ReplyShape
from protocol.jobs import Token
from tests.support.chat_families import byte_level, sentence_piece
from tests.support.scripted_api import smollm_files

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def vocabulary_of(tokenizer):
    return Vocabulary(tokenizer, tokenizer.get_vocab_size())


@pytest.fixture(scope="module")
def smollm():
    return vocabulary_of(smollm_files().tokenizer)


def encode(vocabulary, text):
    return vocabulary.encode(text, add_special_tokens=False, limit=10_000, param="prompt")


def run(vocabulary, tokens, **rules):
    output = Output(0, TextRules(vocabulary=vocabulary, hidden=frozenset(), **rules))
    for count, token in enumerate(tokens, 1):
        output.add(Token(0, token, "length" if count == len(tokens) else None))
        if output.finish:
            break
    return "".join(text for _, text in output.pieces), output


@quick
@given(st.lists(st.integers(0, 49151) | st.integers(100, 260), min_size=1))
def test_any_tokens_give_the_text_that_the_tokenizer_gives(smollm, tokens):
    assert run(smollm, tokens)[0] == smollm.decode(tokens)


@quick
@given(st.text("ab \n\u00e9\u4e16\U0001f600\ufffd", min_size=1))
def test_sentence_piece_loses_its_leading_space_only_at_the_start_of_a_text(text):
    vocabulary = vocabulary_of(sentence_piece())
    tokens = encode(vocabulary, text)
    assert run(vocabulary, tokens, opens_text=True)[0] == text
    assert run(vocabulary, tokens)[0] == " " + text


def test_a_token_beyond_the_tokenizer_has_no_text():
    assert run(Vocabulary(byte_level(), 300), [299])[0] == ""


@quick
@given(
    st.text("ab \u4e16", min_size=1, max_size=30),
    st.lists(st.text("ab \u4e16", min_size=1, max_size=4), min_size=1, max_size=3),
    st.booleans(),
)
def test_text_ends_at_the_first_stop_string_to_be_complete(smollm, text, stops, keep):
    tokens = encode(smollm, text)
    got, output = run(smollm, tokens, stop=Markers(stops), keep_stop=keep)
    end = next((n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))), None)
    if end is None:
        assert (got, output.finish) == (text, "length")
        return
    longest = max(len(stop) for stop in stops if text[:end].endswith(stop))
    assert (got, output.finish) == (text[: end if keep else end - longest], "stop")
    assert smollm.decode(tokens[: output.count]).startswith(text[:end])
    assert not smollm.decode(tokens[: output.count - 1]).startswith(text[:end])


def test_stop_strings_wait_for_min_tokens(smollm):
    tokens = encode(smollm, "one, two, three, four")
    assert run(smollm, tokens, stop=Markers([","]), min_tokens=3)[0] == "one, two"
    assert run(smollm, tokens, stop=Markers([","]), min_tokens=4)[0] == "one, two, three"


def run_reply(text, stops, thinking="maybe", **rules):
    """The pieces of an answer that comes one byte at a time, joined by kind."""
    vocabulary = vocabulary_of(byte_level())
    shape = ReplyShape(thinking=thinking, format="hermes", tools={"f": {}})
    _, output = run(vocabulary, encode(vocabulary, text), stop=Markers(stops), shape=shape, **rules)
    groups = itertools.groupby(output.pieces, key=lambda piece: piece[0])
    return [(kind, "".join(text for _, text in group)) for kind, group in groups], output.finish


@pytest.mark.parametrize(("thinking", "opening"), [("maybe", "<think>"), ("begun", "")])
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(thinking, opening):
    text = opening + "The Question: is\n\neasy.</think>\n\nFour. Question: What"
    assert run_reply(text, ["Question:", "\n\n", "think"], thinking) == (
        [("reasoning", "The Question: is\n\neasy."), ("content", "Four. ")],
        "stop",
    )


def test_a_stop_string_does_not_cut_a_call_or_reach_across_one():
    call = '<tool_call>\n{"name": "f", "arguments": {"a": "END"}}\n</tool_call>'
    pieces, finish = run_reply(f"So E{call}ND\nMore", ["END", "\n"])
    assert finish == "tool_calls"
    assert pieces == [
        ("content", "So E"),
        ("call", "f"),
        ("arguments", '{"a": "END"}'),
        ("content", "ND"),
    ]
    assert run_reply(f"So END{call}", ["END"], keep_stop=True) == ([("content", "So END")], "stop")
