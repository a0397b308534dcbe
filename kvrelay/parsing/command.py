"""A command that takes vLLM's options and --config, and whose help is grouped by topic."""

import os
from dataclasses import replace
from itertools import filterfalse
from typing import Any

from typer.core import TyperCommand

from engine.errors import StartupError
from kvrelay.options import LABELS, NOTES, variable
from kvrelay.parsing.config_file import read_config
from kvrelay.parsing.topics import GENERAL, TOPICS, topic_of
from kvrelay.parsing.translation import translate
from kvrelay.parsing.vllm_options import OFF, ON, RENAMED, RULES, SHORT, Renamed
from kvrelay.parsing.words import Given, Words, split
from kvrelay.settings import NOT_FOR_SERVE, ClusterSettings
from node.settings import NodeSettings
from proxy.settings import ProxySettings

_TAKE_SEVERAL = {"served-model-name", "api-key"}
_SEARCH = "kvrelay.help"


class ServiceCommand(TyperCommand):
    """It rewrites the words as plain options of ours, which Typer then parses."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        params = {_name(param): param for param in self.get_params(ctx)}
        switches = {name for name, param in params.items() if getattr(param, "is_flag", False)}
        texts = params.keys() - switches - {"hf-token"}  # It may have no value.
        words = _split(args, switches, texts)
        if asked := _last(words.options, "help"):
            ctx.meta[_SEARCH] = "" if asked.text in (ON, "all") else asked.text
            return super().parse_args(ctx, ["--help"])

        from_file = _from_file(words, texts)
        if not (words.plain or _last([*from_file, *words.options], "model")):
            _release_model(words)
        plain = _models(words.plain, several="other-models" in params)
        repeatable = [name for name, param in params.items() if param.multiple]
        given = (*_from_variables(texts), *from_file, *words.options, *plain)
        result = translate(filterfalse(_is_idle_token, given), params, repeatable, _takers())

        ctx.meta[NOTES] = result.notes
        ctx.meta[LABELS] = {params[each.name].name: each.label for each in result.options}
        flags = [
            word
            for each in result.options
            if each.name != "model"
            for word in _as_words(each, params[each.name], each.name in switches)
        ]
        model = _last(result.options, "model")
        return super().parse_args(ctx, [*flags, "--", *(model.values if model else ())])

    def format_options(self, ctx: Any, formatter: Any) -> None:
        wanted = ctx.meta.get(_SEARCH, "").lower().replace("_", "-")
        groups: dict[str, list[tuple[str, str]]] = {topic: [] for topic in (GENERAL, *TOPICS)}
        for param in self.get_params(ctx):
            name, topic = _name(param), topic_of(_name(param))
            others = _other_names(name)
            record = param.get_help_record(ctx)
            if record and wanted in " ".join([topic.lower(), name, *others]):
                also = f" Also {', '.join(others)}." if others else ""
                groups[topic].append((record[0], record[1] + also))
        for topic, records in groups.items():
            if records:
                with formatter.section(topic):
                    formatter.write_dl(records)
        formatter.write_paragraph()
        formatter.write_text("--help=WORD shows only the topics and options that have that word.")


def _name(param: Any) -> str:
    return str(param.opts[0]).removeprefix("--").lower()


def _last(options: list[Given], name: str) -> Given | None:
    return next((each for each in reversed(options) if each.name == name), None)


def _split(args: list[str], switches: set[str], texts: set[str]) -> Words:
    theirs = {name for name, rule in RULES.items() if rule.takes == 0}
    single = texts | RENAMED.keys() | (RULES.keys() - theirs)
    return split(args, switches | theirs, single, _TAKE_SEVERAL)


def _from_variables(own: set[str]) -> list[Given]:
    """Those with vLLM's name for one of our options. The settings read the others themselves."""
    names = (old for old, new in RENAMED.items() if new.name.split(".")[0] in own - {old})
    variables = {name: variable(name.replace("-", "_")) for name in names}
    return [
        Given(name, [text], key) for name, key in variables.items() if (text := os.environ.get(key))
    ]


def _from_file(words: Words, texts: set[str]) -> list[Given]:
    named = [each.text for each in words.options if each.name == "config"]
    if len(named) > 1:
        raise StartupError("--config is given twice, and only one file is read")
    file = named[0] if named else os.environ.get(variable("config"))
    options = read_config(file, texts) if file else []
    if nested := _last(options, "config"):
        raise StartupError(f"{nested.place}: a --config file cannot name another")
    return options


def _models(words: list[str], several: bool) -> list[Given]:
    if len(words) > 1 and not several:
        raise StartupError(f"expected one MODEL, but {len(words)} words belong to no option")
    others = [Given("other-models", words[1:], "MODEL")] if words[1:] else []
    return [*(Given("model", [word], "MODEL") for word in words[:1]), *others]


def _release_model(words: Words) -> None:
    """In `--served-model-name NAME MODEL`, with no other MODEL, the last word is the model."""
    for index, option in enumerate(words.options):
        if option.name in (*_TAKE_SEVERAL, "hf-token") and len(option.values) > 1:
            words.options[index] = replace(option, values=option.values[:-1])
            words.plain.append(option.values[-1])
            return


def _is_idle_token(option: Given) -> bool:
    """Without a token, --hf-token asks for the saved login, which is used anyway."""
    return option.name == "hf-token" and option.text in ("", ON, OFF)


def _as_words(option: Given, param: Any, is_switch: bool) -> list[str]:
    if not is_switch:
        return [param.opts[0], option.text]
    state = {ON: True, "1": True, OFF: False, "0": False}.get(option.text.strip().lower())
    if state is None:
        raise StartupError(f"{option.label} {option.text!r}: expected true or false")
    return list(param.opts[:1] if state else param.secondary_opts[:1])


def _takers() -> dict[str, str]:
    """Which commands take each option of a service."""
    takers = dict.fromkeys(ClusterSettings.model_fields, "`serve` takes")
    for kind, only, with_serve in (
        (ProxySettings, "`proxy` takes", "`serve` and `proxy` take"),
        (NodeSettings, "`prefill` and `decode` take", "`serve`, `prefill` and `decode` take"),
    ):
        takers |= {
            name: only if name in NOT_FOR_SERVE else with_serve for name in kind.model_fields
        }
    return {name.replace("_", "-"): text for name, text in takers.items()}


def _other_names(name: str) -> list[str]:
    aliases = (old for old, new in RENAMED.items() if new == Renamed(name) and "." not in old)
    return [*(short for short, long in SHORT.items() if long == name), *map("--{}".format, aliases)]
