"""Reads --config: a YAML mapping from options' names to their values.

A value is kept as the text that was written, so that `revision: 0123` or `api-key: no` means what
it would on the command line.
"""

import json
import os
import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import yaml
from yaml.constructor import SafeConstructor

from api.model.hub import read_text
from api.yaml_file import NULL, compose, not_yaml, place_of
from engine.errors import StartupError
from kvrelay.parsing.vllm_options import OFF, ON
from kvrelay.parsing.words import Given, option_name

MAX_BYTES = 2**20
_BOOL = "tag:yaml.org,2002:bool"
_SECRET = re.compile(r"(api.key|secret|password|^tenants)$")
_EXAMPLE = "such as `max-model-len: 4096`"


def read_config(file: str, texts: Collection[str]) -> list[Given]:
    """`texts` are the options that are not switches. An entry without a value is unset,
    unless it is a secret."""
    path = Path(os.path.expanduser(file))
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise StartupError(f"--config {file} is over 1 MiB, so it is no file of options")
    text = read_text(path, StartupError)
    try:
        options = [_option(file, key, value, texts) for key, value in _entries(file, text)]
    except yaml.MarkedYAMLError as error:
        raise StartupError(not_yaml(file, error)) from None
    except RecursionError:
        raise StartupError(f"{file} is nested too deeply") from None
    return [option for option in options if option.values]


def _entries(file: str, text: str) -> list[tuple[yaml.Node, yaml.Node]]:
    if (mapping := compose(file, text, StartupError)) is None:
        return []
    if not isinstance(mapping, yaml.MappingNode):
        raise StartupError(f"{place_of(file, mapping)}: expected an option a line, {_EXAMPLE}")
    SafeConstructor().flatten_mapping(mapping)  # It applies `<<`.
    return list(mapping.value)


def _option(file: str, key: yaml.Node, value: yaml.Node, texts: Collection[str]) -> Given:
    place = place_of(file, key)
    if not isinstance(key, yaml.ScalarNode):
        raise StartupError(f"{place}: expected an option's name, {_EXAMPLE}")
    name, negated = option_name(key.value.strip())
    if name == "tenants" and isinstance(value, yaml.MappingNode):
        raise StartupError(f"{place}: tenants need a file of their own, named by --tenants")
    if value.tag == _BOOL and name not in texts:
        is_on = SafeConstructor().construct_object(value) != negated
        values = [ON if is_on else OFF]
    elif negated:
        raise StartupError(f"{place}: {key.value} takes true or false")
    else:
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        values = [_text(item, place) for item in items if item.tag != NULL]
        if not values and _SECRET.search(name):  # Left unset, it would leave the service open.
            raise StartupError(
                f"{place}: {key.value} has no value. Put the value in quotes, or remove the line"
            )
    return Given(name, values, key.value, place)


def _text(node: yaml.Node, place: str) -> str:
    if node.tag.startswith("!"):
        raise StartupError(f"{place}: YAML reads `!` as a tag. Put the value in quotes")
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    try:
        value = SafeConstructor().construct_object(node, deep=True)
        pieces = json.JSONEncoder(default=str).iterencode(value)
        text = "".join(islice(pieces, MAX_BYTES + 1))  # Nested aliases grow exponentially.
    except (TypeError, ValueError) as error:
        raise StartupError(f"{place}: its value cannot be written as JSON: {error}") from None
    if len(text) > MAX_BYTES:
        raise StartupError(f"{place}: with its aliases written out, its value is over 1 MiB")
    return text
