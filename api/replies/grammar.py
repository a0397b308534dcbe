"""One grammar for a whole reply: its reasoning, and then its content or its tool calls."""

from functools import partial

from api import limits
from api.grammars import checked, needs_tool_grammar
from api.model.vocabulary import Vocabulary
from api.refusals import Ignore
from api.replies.formats import FORMATS
from api.replies.formats.format import Constraint
from api.replies.lark import Lark
from api.replies.parser import ReplyShape
from api.tools.offer import ToolOffer
from protocol.errors import bad_request
from protocol.jobs import Grammar
from sandbox.limits import limited


class ReplyGrammars:
    def __init__(self, vocabulary: Vocabulary, markers: tuple[str, ...]) -> None:
        # Besides the special tokens, llguidance keeps every added token like <this> out of text.
        self._tokens = {
            name: id
            for name, id in vocabulary.added_in(markers).items()
            if id in vocabulary.special or (name.startswith("<") and name.endswith(">"))
        }

    def combine(
        self, shape: ReplyShape, content: Grammar | None, offer: ToolOffer | None, ignore: Ignore
    ) -> Grammar | None:
        """If the offer needs a grammar, its schemas must be enforceable."""
        if offer and needs_tool_grammar(content, offer):
            schemas = {function.name: function.parameters or {} for function in offer.callable}
        elif content and shape.thinking != "no":
            schemas = {}
        else:
            return content
        constraint = Constraint(
            shape=shape,
            content=content,
            schemas=schemas,
            required=bool(offer and offer.required),
            unenforced=partial(_report, offer, ignore),
        )
        lark = Lark(self._tokens)
        text = lark.text(FORMATS[shape.format].rule(lark, constraint))
        param = "tools" if offer else "response_format"
        with limited(limits.compiling(param, len(text), param)):
            return checked(Grammar("lark", text), param)


def _report(offer: ToolOffer | None, ignore: Ignore, tool: str, keyword: str) -> None:
    where, why = f"$.{keyword} of the tool {tool!r}", "this model writes each parameter apart"
    if offer and any(function.strict for function in offer.callable if function.name == tool):
        message = f"tools: {where} cannot be enforced: {why}. Put it inside a parameter."
        raise bad_request(message, "tools", "unenforceable_schema")
    ignore("tools", f"{where} is not enforced: {why}")
