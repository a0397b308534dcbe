import random

import pytest

from engine.speculation import ngrams
from engine.speculation.lookup import LookUp
from engine.speculation.ngrams import PromptIndex, Table, hashes_before

TEXT = random.Random(0).sample(range(50_000), 3000)


def look_up(prompt, shortest=1, longest=None):
    return LookUp(PromptIndex(prompt), 1000, 32, shortest, longest)


def drafts_along(drafter, prompt, answer, least_chance=0.0):
    """What it proposes after each token of an answer."""
    tokens, drafts = list(prompt), []
    for token in answer:
        tokens.append(token)
        draft = drafter.propose(tokens, 4, least_chance)
        drafts.append(draft and draft.tokens)
    return drafts


@pytest.mark.parametrize("length", [1, 2, 5, 9, 40])
def test_a_text_is_indexed_alike_at_once_and_token_by_token(length):
    at_once, one_by_one = Table(3000, 16), Table(3000, 16)
    for ends in (range(1, min(3, length)), range(min(3, length), length)):
        at_once.add_all(TEXT, ends)
    for end in range(1, length):
        one_by_one.add(hashes_before(TEXT, end), end)
        assert [at_once.find(value) for value in hashes_before(TEXT, end)] == [end] * len(
            hashes_before(TEXT, end)
        )
    assert (at_once._slots == one_by_one._slots).all()


def test_a_quotation_is_drafted_from_its_first_token_and_new_text_is_not():
    drafts = drafts_along(look_up(TEXT[:200]), TEXT[:200], TEXT[300:310] + TEXT[50:60])
    assert drafts == [None] * 10 + [TEXT[at : at + 4] for at in range(51, 61)]


def test_an_answer_that_repeats_itself_is_drafted_past_its_own_end():
    assert drafts_along(look_up([9]), [9], [1, 2, 1, 2])[-2:] == [[2, 1, 2, 1], [1, 2, 1, 2]]


def test_after_an_edit_the_copy_resumes_where_it_broke_off():
    prompt = [*TEXT[:20], 7, *TEXT[20:40], 7, *TEXT[40:60]]
    assert drafts_along(look_up(prompt), prompt, [*TEXT[:19], 8, 7])[-1] == TEXT[20:24]


def test_matches_that_keep_failing_stop_giving_drafts_without_ever_being_verified():
    pairs = [token for at in range(0, 400, 10) for token in TEXT[at : at + 2]]
    drafts = drafts_along(look_up(TEXT[:400]), TEXT[:400], pairs, least_chance=0.2)[1::2]
    assert drafts[0] and not any(drafts[10:])


def test_a_match_counts_only_between_the_configured_lengths():
    drafter = look_up(TEXT[:99], shortest=3, longest=4)
    assert drafts_along(drafter, TEXT[:99], TEXT[10:13]) == [None, None, TEXT[13:17]]
    first, *_, before_last, last = drafter.propose(TEXT[:99] + TEXT[10:14], 32, 0).chances
    assert last / before_last == pytest.approx(first)


def test_a_long_prompt_and_a_resumed_answer_are_read_a_little_at_each_step(monkeypatch):
    monkeypatch.setattr(ngrams, "_TOKENS_AT_ONCE", 100)
    prompt, index = TEXT[:1000], PromptIndex(TEXT[:1000])
    choices = [LookUp(index, 2000, 32, 1, None) for _ in range(8)]
    tokens = prompt + TEXT[1000:2000] + TEXT[900:904]
    assert [choice.propose(tokens, 2, 0) for choice in choices] == [None] * 8
    assert index._indexed <= 101 and choices[0]._read <= 1064
    assert [choices[0].propose(tokens, 2, 0) for _ in range(16)][-1].tokens == TEXT[904:906]
