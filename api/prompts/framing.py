"""Escapes the chat template's markers inside messages, so that no message can forge a turn.

A token is escaped if the chat template writes it. The tokenizer's `special` flag is no guide:
DeepSeek's role markers lack it, and a fine-tune's `[PII]` often has it.
"""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from api.model.vocabulary import BREAK, LATE_BREAK, Vocabulary
from api.replies.parser import Think

# A template may print a text as JSON or as a Python value, which would spell the tokenizer's breaks
# out as escapes. So the template gets these stand-ins, which such printers leave as they are.
# A client cannot use them: where its own text has their prefix, that is escaped like a marker.
_PREFIX = "~0917"
_EARLY, _LATE = f"{_PREFIX}0", f"{_PREFIX}1"
CUT = f"{_PREFIX}2"
"""Follows the text of the message that the model is to continue. The prompt ends there."""


class Framing:
    def __init__(
        self, vocabulary: Vocabulary, written: Iterable[str], reserved: Iterable[int]
    ) -> None:
        """`written` is the text that the template may put around messages.

        The `reserved` tokens, such as those that end an answer, are escaped even if it lacks them.
        """
        around, always = "\0".join(written), set(reserved)
        names = [
            name
            for name, id in vocabulary.added.items()
            if id in always or (name in around and (id in vocabulary.special or _is_marker(name)))
        ]
        # A client's own BREAK would be deleted, and could join two halves into a marker.
        early = [BREAK, *(name for name in names if name not in vocabulary.matched_late)]
        self._early = _first_letters(early)
        self._late = _first_letters(name for name in names if name in vocabulary.matched_late)

    def as_text(self, value: Any) -> Any:
        """Escape the markers in every string of JSON-like data. Apply it only once to a value."""
        if isinstance(value, str):
            value = value.replace(_PREFIX, _PREFIX[0] + _EARLY + _PREFIX[1:])
            value = self._late.sub(lambda letter: letter[0] + _LATE, value)
            return self._early.sub(lambda letter: letter[0] + _EARLY, value)
        if isinstance(value, list):
            return [self.as_text(item) for item in value]
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        return value

    def as_answer(self, text: str, think: Think) -> str:
        """An assistant's text keeps the markers of its reasoning, which templates look for."""
        thought, end, answer = text.partition(think.end)
        space, start, rest = thought.partition(think.start)
        if space.strip():
            space, start, rest = "", "", thought
        return f"{space}{start}{self.as_text(rest)}{end}{self.as_text(answer)}"


def with_breaks(rendered: str) -> str:
    """Replace the stand-ins in a template's output with the breaks that the tokenizer knows."""
    return rendered.replace(_EARLY, BREAK).replace(_LATE, LATE_BREAK)


def _first_letters(names: Iterable[str]) -> re.Pattern[str]:
    """Matches the first letter of each name in a text, also where names overlap."""
    # Mistral has a thousand names. Grouped by their start, most are ruled out by one comparison.
    patterns = []
    for lead, group in groupby(sorted(name for name in names if name[1:]), lambda name: name[:2]):
        rests = "|".join(re.escape(name[2:]) for name in group)
        patterns.append(f"{re.escape(lead[0])}(?={re.escape(lead[1])}(?:{rests}))")
    return re.compile("|".join(patterns) or "(?!)")


def _is_marker(name: str) -> bool:
    """Tokenizers also add plain words and runs of white space (Gemma), which frame nothing."""
    return bool(name.strip()) and not name.strip().isalnum()
