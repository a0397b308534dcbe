"""Sorts the options that were given into ours, those that change nothing, and those refused."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from engine.errors import StartupError
from kvrelay.output import printable
from kvrelay.parsing.vllm_options import LISTS, OFF, ON, RENAMED, RULES, refusing_rule
from kvrelay.parsing.words import Given, join_dotted

_MODEL_ID = re.compile(r"[\w.-]+/[\w.-]+")


@dataclass
class Translation:
    options: list[Given] = field(default_factory=list)
    """Under our names, each with one value."""
    notes: list[str] = field(default_factory=list)
    """For the log."""


def translate(
    given: Iterable[Given],
    own: Collection[str],
    repeatable: Collection[str],
    elsewhere: Mapping[str, str],
) -> Translation:
    """`own` are this command's options, and `elsewhere` says which commands take the others.

    All that is refused is raised as one error, so that one more try is enough.
    """
    result, idle, foreign = Translation(), [], []
    refused: dict[str, list[str]] = {}
    named = _with_keys_as_one(join_dotted(map(_renamed, given)))
    options = _last_of_each(named, repeatable, result.notes)
    for option in options:
        name, rule = option.name, RULES.get(option.name)
        if not (rule or name in own or name in elsewhere):
            rule = refusing_rule(name)
        advice = None
        if rule and rule.accepts(option.text or ON):
            idle.append(option.spelled)
        elif rule and not (name in own and option.text in rule.ours):
            advice = rule.advice
        elif name in own:
            if (advice := _miscounted(option)) is None:
                result.options.append(replace(option, values=[option.text]))
        elif name in elsewhere and option.place:  # One file may serve all of a cluster's commands.
            foreign.append(option.spelled)
        elif name in elsewhere:
            advice = f"Only {elsewhere[name]} this option."
        else:
            advice = _unknown(name, [*own, *RENAMED, *RULES])
        if advice:
            refused.setdefault(advice, []).append(_shown(option))
    if refused:
        raise StartupError(_refusal(refused))
    if idle:
        result.notes.append(f"These options change nothing here: {', '.join(idle)}.")
    if foreign:
        result.notes.append(f"These options are for other services: {', '.join(foreign)}.")
    return result


def _renamed(option: Given) -> Given:
    if (new := RENAMED.get(option.name)) is None:
        return option
    return replace(option, name=new.name, values=list(map(new.convert, option.values)))


def _with_keys_as_one(options: list[Given]) -> list[Given]:
    """Each --api-key of the command line adds to those before it. They replace a file's."""
    result, typed = [], list[str]()
    for option in options:
        if option.name == "api-key" and option.values:
            if not option.place:
                _refuse_model_as_key(option)
                typed += option.values
            keys = option.values if option.place else typed
            option = replace(option, values=[json.dumps(keys) if len(keys) > 1 else keys[0]])
        result.append(option)
    return result


def _refuse_model_as_key(option: Given) -> None:
    if any(_MODEL_ID.fullmatch(word) or os.path.isdir(word) for word in option.values[1:]):
        raise StartupError(
            f"a word after {option.spelled} looks like a model, and would become a key. "
            "Put each MODEL before the options. If it is a key, repeat --api-key for it"
        )


def _last_of_each(
    options: list[Given], repeatable: Collection[str], notes: list[str]
) -> list[Given]:
    last: dict[str, Given] = {}
    for option in options:
        before = last.get(option.name)
        twice_in_file = before and before.place and option.place and "." not in option.spelled
        if before and twice_in_file and before.values != option.values:
            notes.append(f"{option.label} replaces {before.label}.")
        last[option.name] = option
    return [each for each in options if each.name in repeatable or last[each.name] is each]


def _miscounted(option: Given) -> str | None:
    if not option.values:
        return "It needs a value."
    if len(option.values) == 1 or option.name in LISTS:
        return None
    return "It takes one value."


def _unknown(name: str, known: list[str]) -> str:
    # vLLM takes any abbreviation that only one option starts with.
    longer = {each for each in known if each.startswith(name)}
    close = sorted(longer) if len(longer) == 1 else get_close_matches(name.lower(), known, 1, 0.75)
    return f"No such option. Did you mean --{close[0]}?" if close else "No such option."


def _shown(option: Given) -> str:
    """With its value only if another would do. A value that we know nothing of may be a secret."""
    rule, text = RULES.get(option.name), option.text
    depends = rule and rule.takes and "." not in option.spelled
    is_plain = text not in (ON, OFF) and text.replace("_", "").replace("-", "").isalnum()
    shown = f"{option.spelled} {text}" if depends and is_plain else option.spelled
    return printable(f"{shown} ({option.place})" if option.place else shown)


def _refusal(refused: dict[str, list[str]]) -> str:
    lines = [f"  {', '.join(options)}: {advice}" for advice, options in refused.items()]
    return "\n".join(["these options cannot be used (see docs/from-vllm.md):", *lines])
