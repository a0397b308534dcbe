"""The schema that a grammar enforces in place of a client's."""

from api.refusals import Ignore
from api.requests.options import Schema
from api.schemas.problems import Origin, Problems
from api.schemas.records import spell_out_names
from api.schemas.rewriting import Rewriter
from api.schemas.text import compiler_error
from api.schemas.trial import drop_what_fails
from api.schemas.unions import separate_options
from protocol.errors import bad_request


def enforceable(schema: Schema, origin: Origin, ignore: Ignore) -> Schema:
    """A copy that llguidance compiles. What it leaves out is reported or, if strict, refused."""
    problems = Problems(schema, origin, ignore)
    rewriter = Rewriter(problems)
    root = rewriter.rewrite(schema)
    for copy, original in rewriter.parts:
        if "propertyNames" in copy and not spell_out_names(copy, rewriter.follow, rewriter.share):
            reason = "keys can be held only to a list, a pattern or a length"
            problems.unenforceable(original, "propertyNames", reason)
    for copy, _ in rewriter.parts:
        if "oneOf" in copy and "anyOf" not in copy and separate_options(copy, rewriter.follow):
            renamed = {"anyOf" if key == "oneOf" else key: value for key, value in copy.items()}
            copy.clear()
            copy.update(renamed)
    if rewriter.definitions:
        root["$defs"] = rewriter.definitions
    if isinstance(options := schema.get("x-guidance"), dict):
        root["x-guidance"] = options
    if error := compiler_error(root):
        drop_what_fails(root, rewriter.parts, problems, origin.strict)
        error = compiler_error(root)
    if error:
        whose = f"The schema of the tool {origin.tool!r}" if origin.tool else "The schema"
        fault = "allows no value" if "unsatisfiable" in error.lower() else "is too complex"
        raise bad_request(f"{origin.param}: {whose} {fault}.", origin.param, "invalid_schema")
    return root
