"""A chat without a server: the real preparer, grammar and parser around a scripted answer."""

import json

import msgspec
from llguidance import LLMatcher, LLTokenizer, grammar_from

from api.endpoints import chat
from api.preparer import Preparer, PreparerSettings, RequestContext
from api.replies.output import Output
from protocol.jobs import Token


class ScriptedChat:
    def __init__(self, files, tool_call_parser="auto", reasoning_parser="auto"):
        self.files = files
        self._tokenizer = LLTokenizer(files.tokenizer.to_str(), eos_token=files.end_tokens)
        settings = PreparerSettings(tool_call_parser, False, reasoning_parser=reasoning_parser)
        self.preparer = Preparer(settings, files)

    def ask(self, messages, **fields):
        """Returns the prompt's tokens."""
        request = msgspec.convert({"messages": messages, **fields}, chat.ChatRequest)
        self.order = chat.prepare(
            self.preparer, request, RequestContext("id", 2**16, names=["model"])
        ).order
        self.job = self.order.jobs[0]
        return self.job.prompt

    @property
    def prompt(self):
        return self.preparer.vocabulary.decode(self.job.prompt)

    def encode(self, text):
        return self.files.tokenizer.encode(text, add_special_tokens=False).ids

    def answer(self, text):
        """The message that a client gets if the model writes this text, and stops."""
        output = Output(0, self.order.rules)
        for token in self.encode(text):
            output.add(Token(0, token))
        output.add(Token(0, self.files.end_tokens[0], "stop"))
        message = {"role": "assistant", "content": "", "reasoning": "", "tool_calls": []}
        for kind, piece in output.pieces:
            if kind == "call":
                function = {"name": piece, "arguments": ""}
                id = f"call_{len(self.job.prompt)}_{len(message['tool_calls'])}"
                message["tool_calls"].append({"id": id, "function": function})
            elif kind == "arguments":
                function["arguments"] += piece
            else:
                message[kind] += piece
        return message

    def matcher(self):
        grammar = self.job.sampling.grammar
        matcher = LLMatcher(self._tokenizer, grammar_from(grammar.kind, grammar.text), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, text):
        """Whether the grammar lets the model write this text, and end there."""
        matcher = self.matcher()
        for token in [*self.encode(text), self.files.end_tokens[0]]:
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        return True


def calls_in(message):
    functions = (call["function"] for call in message["tool_calls"])
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
