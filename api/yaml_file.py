"""Reads a YAML file as nodes, which keep their lines, and their text as it was written.

The file may hold secrets, so no message quotes it.
"""

import re
from collections.abc import Iterator
from typing import cast

import yaml

NULL = "tag:yaml.org,2002:null"
_QUOTED_NAME = re.compile(r"(alias|anchor|tag|handle) '.*")
"""A key that starts with `*`, `&` or `!` is read as such a name."""


def compose(file: str, text: str, fault: type[Exception]) -> yaml.Node | None:
    """The file's one document, or None if it is empty."""
    try:
        documents = [each for each in _documents(text) if each.tag != NULL]
    except yaml.MarkedYAMLError as error:
        raise fault(not_yaml(file, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise fault(f"{file}, line {line}: not YAML: a control character") from None
    except RecursionError:
        raise fault(f"{file} is nested too deeply") from None
    if len(documents) > 1:
        raise fault(f"{place_of(file, documents[1])}: a second document, after `---`")
    return documents[0] if documents else None


def _documents(text: str) -> Iterator[yaml.Node]:
    loader = yaml.SafeLoader(text)
    try:
        while loader.check_node():
            yield cast(yaml.Node, loader.get_node())
    except (ValueError, OverflowError):  # PyYAML lets these out, as for "\U99999999".
        problem = "an escape or a number is out of range"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=loader.get_mark()) from None


def not_yaml(file: str, error: yaml.MarkedYAMLError) -> str:
    start = error.context_mark
    mark = error.problem_mark or start
    problem, context = (_QUOTED_NAME.sub(r"\1", t or "") for t in (error.problem, error.context))
    within = f" ({context}, from line {start.line + 1})" if start else ""
    return f"{file}, line {mark.line + 1 if mark else 1}: not YAML: {problem}{within}"


def place_of(file: str, node: yaml.Node) -> str:
    return f"{file}, line {node.start_mark.line + 1}"
