import json
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from tests.api.test_reply_parser import FORMATS, FRAGMENTS, parse
from tests.support.fuzzing import VALUES, examples, splices

TOOLS = ("f", "function")
CALLS = st.lists(
    st.tuples(st.sampled_from([*TOOLS, "other"]), VALUES.map(lambda v: json.dumps({"a": v}))),
    min_size=1,
    max_size=2,
)
PIECES = st.sampled_from([*FRAGMENTS, '"name": "other", ', "\\ud800", "[]", "null", ""])
AROUND = st.lists(PIECES | st.text(max_size=3), max_size=3).map("".join)


@st.composite
def replies(draw):
    format = draw(st.sampled_from(FORMATS))
    text = draw(AROUND) + format.write(draw(CALLS)) + draw(AROUND)
    return format, draw(splices(PIECES | st.text(max_size=3)))(text)


@examples(300)
@given(
    replies(),
    st.lists(st.integers(0, 2**16), max_size=6),
    st.sampled_from(["no", "maybe", "begun"]),
    st.booleans(),
)
def test_a_damaged_reply_reads_the_same_in_any_pieces(reply, cuts, thinking, parallel):
    format, text = reply
    edges = sorted([0, len(text), *(cut % (len(text) + 1) for cut in cuts)])
    whole, cut, spelled = (
        parse(format, pieces, thinking, TOOLS, parallel)
        for pieces in ([text], [text[a:b] for a, b in pairwise(edges)], text)
    )
    assert whole == cut == spelled
    calls = [name for kind, name in whole if kind == "call"]
    assert set(calls) <= set(TOOLS) and (parallel or len(calls) <= 1)
    for (before, _), (kind, piece) in pairwise([("", ""), *whole, ("", "")]):
        assert (before == "call") == (kind == "arguments")
        assert kind != "arguments" or piece.startswith("{")
        piece.encode()
    if thinking == "no" and not calls:
        assert "".join(piece for _, piece in whole) == text


@examples(100)
@given(st.sampled_from(FORMATS), CALLS, st.integers(0, 2**16))
def test_a_reply_that_is_cut_off_gives_only_the_start_of_its_calls(format, calls, length):
    text = format.write(calls)
    whole, part = (
        "".join(f"\0{kind}\0{piece}" for kind, piece in parse(format, [each]) if kind != "content")
        for each in (text, text[: length % len(text)])
    )
    assert whole.startswith(part)
