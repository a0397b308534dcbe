"""Turns `bad_words` into the runs of tokens that an answer must not contain."""

from api import limits
from api.model.vocabulary import Vocabulary
from protocol.errors import bad_request


def bad_word_tokens(words: list[str], vocabulary: Vocabulary) -> list[list[int]]:
    """Each word as it is tokenized at the start of a text, and after a space."""
    runs: dict[tuple[int, ...], None] = {}
    total, most = 0, limits.MAX_BAD_WORD_TOKENS
    for index, word in enumerate(words):
        stem = word.lstrip() or word
        for text in (stem, f" {stem}"):
            run = vocabulary.encode(text, add_special_tokens=False, limit=most, param="bad_words")
            if not run:
                raise bad_request(f"bad_words[{index}] has no tokens.", "bad_words")
            if tuple(run) not in runs:
                runs[tuple(run)] = None
                total += len(run)
        if total > most:
            message = f"bad_words has more than {most} tokens, with and without a leading space."
            raise bad_request(message, "bad_words")
    return list(map(list, runs))
