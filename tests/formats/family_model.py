"""Renders, constrains and parses one reply of a model family, without weights."""

import functools
import json
from dataclasses import dataclass, field

from ata_integrations.engine.chat_template import ChatTemplate
from ata_integrations.formats import FormatBuilder
from ata_integrations.protocol.outputs import ReasoningDelta, TextDelta
from ata_integrations.protocol.request import Request
from tests.families import FAMILIES

QUESTION = {"role": "user", "content": "Go"}


@dataclass
class ParsedReply:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)


class FamilyModel:
    def __init__(self, tokenizer):
        self.tokenizer, self.chat_template = tokenizer, ChatTemplate(tokenizer)
        end_tokens = frozenset({tokenizer.eos_token_id})
        self.builder = FormatBuilder(tokenizer, len(tokenizer), end_tokens)

    def start_turn(self, messages=(QUESTION,), **fields):
        return Turn(self, self.builder.build_format(Request.build(messages=messages, **fields)))


class Turn:
    """One request, rendered up to the start of its reply."""

    def __init__(self, model, reply_format):
        self.tokenizer, self.format = model.tokenizer, reply_format
        self._silent_ids = model.chat_template.special_token_ids - reply_format.syntax_token_ids
        self.prompt = model.chat_template.render(
            reply_format.messages, reply_format.tools, options=reply_format.template_options
        )

    def remove_prefilled(self, reply):
        """Return the part of `reply` that the prompt does not already end with."""
        length = max(n for n in range(len(reply) + 1) if self.prompt.text.endswith(reply[:n]))
        return reply[length:]

    def is_accepted(self, reply):
        """Whether the grammar allows `reply` and an end token, or forces the end on the way."""
        grammar, end_token = self.format.create_grammar(self.prompt), self.tokenizer.eos_token_id
        for token in [*self._encode(reply), end_token]:
            mask = grammar.get_allowed_mask()
            if not mask[token]:
                return mask.sum() == 1 and bool(mask[end_token])
            grammar.accept_token(token)
        return True

    def parse_reply(self, reply, is_truncated=False):
        """Parse `reply` token by token, omitting the special tokens that the engine omits."""
        parser, parsed, calls = self.format.create_parser(self.prompt), ParsedReply(), {}
        tokens = [token for token in self._encode(reply) if token not in self._silent_ids]
        deltas = [delta for token in tokens for delta in parser.feed(self.tokenizer.decode(token))]
        for delta in deltas + parser.finish(is_truncated):
            if isinstance(delta, TextDelta):
                parsed.text += delta.text
            elif isinstance(delta, ReasoningDelta):
                parsed.reasoning += delta.text
            else:
                calls.setdefault(delta.index, [delta.name, ""])[1] += delta.arguments
        parsed.calls = [(name, json.loads(arguments)) for name, arguments in calls.values()]
        return parsed

    def _encode(self, reply):
        return self.tokenizer.encode(self.remove_prefilled(reply), add_special_tokens=False)


@functools.cache
def get_family_model(name):
    return FamilyModel(FAMILIES[name].make_tokenizer())
