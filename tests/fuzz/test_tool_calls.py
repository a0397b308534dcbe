from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from api.replies.parser import Spacing
from tests.api.test_reply_parser import FORMATS, fragments, named, parse, write
from tests.support.fuzzing import VALUES, examples, splices

TOOLS = ("f", "function")
SCHEMA = {"properties": {"text": {"type": "string"}, "list": {"type": "array"}}}
ARGUMENTS = st.dictionaries(st.sampled_from(["text", "list", "any"]), VALUES, max_size=2)
CALLS = st.lists(st.tuples(st.sampled_from([*TOOLS, "other"]), ARGUMENTS), min_size=1, max_size=2)
ODDITIES = st.sampled_from(['"name": "other", ', "\\ud800", "[]", "null", ""]) | st.text(max_size=3)
each_format = pytest.mark.parametrize("format", FORMATS, ids=named)


@each_format
def test_a_damaged_reply_reads_the_same_in_any_pieces(format):
    pieces = fragments(format) | ODDITIES
    around = st.lists(pieces, max_size=3).map("".join)

    @examples(25)
    @given(
        st.tuples(around, CALLS.map(lambda calls: write(format, *calls)), around).map("".join),
        splices(pieces),
        st.lists(st.integers(0, 2**16), max_size=6),
        st.sampled_from(["no", "maybe", "begun"]),
        st.booleans(),
        st.booleans(),
    )
    def check(sound, damage, cuts, thinking, parallel, cut_off):
        text = damage(sound)
        edges = sorted([0, len(text), *(cut % (len(text) + 1) for cut in cuts)])
        whole, cut, spelled = (
            parse(format, each, thinking, parallel, SCHEMA, cut_off, spacing=Spacing("\n", "\n\n"))
            for each in ([text], [text[a:b] for a, b in pairwise(edges)], text)
        )
        assert whole == cut == spelled
        calls = [name for kind, name in whole if kind == "call"]
        assert set(calls) <= set(TOOLS) and (parallel or len(calls) <= 1)
        for (before, _), (kind, piece) in pairwise([("", ""), *whole, ("", "")]):
            assert (before == "call") == (kind == "arguments")
            assert kind != "arguments" or piece.startswith("{")
            piece.encode()
        if thinking == "no" and not calls and not format.channels:
            assert "".join(piece for _, piece in whole) == text

    check()


@each_format
@examples(5)
@given(calls=CALLS)
def test_a_reply_that_is_cut_off_gives_only_the_start_of_its_calls(format, calls):
    def calls_in(text, cut_off):
        pieces = parse(format, [text], "maybe", schema=SCHEMA, cut_off=cut_off)
        return "".join(f"\0{kind}\0{piece}" for kind, piece in pieces if kind != "content")

    text = write(format, *calls)
    whole = calls_in(text, cut_off=False)
    for end in range(len(text)):
        assert whole.startswith(calls_in(text[:end], cut_off=True))
