"""`propertyNames`, which llguidance lacks, as keywords that it has."""

from collections.abc import Callable

from api.requests.options import Schema
from api.schemas.formats import KEY_PATTERNS
from api.schemas.keywords import Subschema, may_be

Follow = Callable[[Subschema], Subschema]


def spell_out_names(record: Schema, follow: Follow, share: Follow) -> bool:
    """Remove the record's `propertyNames`. Returns whether its other keywords now say as much."""
    names = follow(record.pop("propertyNames"))
    if names is True:
        return True
    names = {"enum": []} if names is False else names
    rules = {key: value for key, value in names.items() if key != "type"}
    if not may_be(names, "string"):  # zod's keys can be numbers, which JSON writes as strings.
        is_number = names["type"] in ("number", "integer") and not rules.keys() & {"const", "enum"}
        rules = {"pattern": "^(?:0|[1-9][0-9]*)$"} if is_number else rules
    if not rules:
        return True
    values = record.get("additionalProperties", True)
    if record.get("properties") or record.get("patternProperties"):
        return False
    if (listed := _listed(rules, follow)) is not None:
        record["properties"] = dict.fromkeys(listed, share(values))
    elif pattern := _pattern(rules):
        record["patternProperties"] = {pattern: values}
    else:
        return False
    record["additionalProperties"] = False
    return True


def _listed(rules: Schema, follow: Follow) -> list[str] | None:
    options = map(follow, rules["anyOf"]) if rules.keys() == {"anyOf"} else [rules]
    names: list[str] = []
    for option in options:
        if isinstance(option, bool) or option.keys() - {"type"} not in ({"const"}, {"enum"}):
            return None
        names += map(str, option.get("enum", [option.get("const")]))
    return names


def _pattern(rules: Schema) -> str | None:
    if rules.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    if rules.keys() <= {"pattern", "format"}:
        return rules.get("pattern") or KEY_PATTERNS.get(rules.get("format", ""))
    return None
