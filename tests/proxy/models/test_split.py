"""Which version a conversation gets."""

import json
from collections import Counter

import pytest

from api.address import Address, address_of
from protocol.rollout import Rule, merge
from proxy.models.split import pick, shifted

CONVERSATIONS = [str(number).encode() for number in range(4000)]


def test_shares_hold_and_a_growing_share_only_gains_conversations():
    before = [pick({"a": 0.9, "b": 0.1}, each) for each in CONVERSATIONS]
    after = [pick({"b": 0.4, "a": 0.6}, each) for each in CONVERSATIONS]
    moves = Counter(zip(before, after, strict=True))
    assert moves["b", "a"] == 0
    assert moves["b", "b"] / 4000 == pytest.approx(0.1, abs=0.02)
    assert moves["a", "b"] / 4000 == pytest.approx(0.3, abs=0.02)


def test_the_other_versions_divide_the_rest_as_they_did_or_else_equally():
    assert shifted({"a": 0.75, "b": 0.25, "c": 0}, "c", 0.5) == {"a": 0.375, "b": 0.125, "c": 0.5}
    assert shifted({"a": 0, "b": 0, "c": 1}, "c", 0.5) == {"a": 0.25, "b": 0.25, "c": 0.5}


@pytest.mark.parametrize("stamp", [1, 2])
def test_two_rules_end_alike_in_whichever_order_they_meet(stamp):
    one, other = {"m": Rule(1, {"a": 1.0})}, {"m": Rule(stamp, {"b": 1.0})}
    here, there = dict(one), dict(other)
    assert (merge(here, other), merge(there, one)) == (True, False)
    assert here == there == other


def conversation(**body):
    return address_of(json.dumps(body).encode()).conversation


def test_every_turn_of_a_conversation_has_its_first_turns_address():
    first = conversation(messages=[{"role": "user", "content": "Hi"}])
    marked = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
    later = [
        {"role": "system", "content": "It is noon."},
        {"role": "user", "content": marked},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "user", "content": "And?"},
    ]
    assert first == conversation(messages=later) == conversation(input="Hi")
    assert first == conversation(input=[{"type": "reasoning"}, *later])
    assert first != conversation(messages=[{"role": "user", "content": "Ho"}])
    assert conversation(prompt=[1, 2]) != conversation(prompt=[1, 3])


@pytest.mark.parametrize("body", [b"", b"[]", b'{"model": 5}', b'{"model": "\xff"}', b"[" * 9999])
def test_a_broken_body_is_left_for_its_route_to_refuse(body):
    assert address_of(body) == Address()


def test_a_fault_elsewhere_in_the_body_does_not_hide_its_model():
    assert address_of(b'{"messages": 5, "previous_response_id": 5, "model": "b"}').model == "b"
