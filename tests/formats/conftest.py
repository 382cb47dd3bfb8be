"""Byte-level tokenizers with small templates modelled on the main model families."""

import functools
import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ata_integrations.formats import FormatBuilder
from ata_integrations.protocol.outputs import TextDelta, ToolCallDelta
from ata_integrations.protocol.request import Request

END = "<|end|>"
JSON_CALL = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}'
FOR_EACH_CALL = "{% for c in m.tool_calls %}"
CALL_TEMPLATES = {
    "tagged": FOR_EACH_CALL
    + "<call>\n"
    + JSON_CALL
    + "}\n</call>{{ '' if loop.last else '\n' }}{% endfor %}",
    "listed": "[CALLS] ["
    + FOR_EACH_CALL
    + JSON_CALL
    + ', "id": "{{ c.id }}"}{{ "" if loop.last else ", " }}{% endfor %}]',
    "named": FOR_EACH_CALL
    + "[CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
    "bare": "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call') }}{% endif %}"
    + FOR_EACH_CALL
    + JSON_CALL.replace("KEY", "parameters")
    + "}{% endfor %}",
    "xml": FOR_EACH_CALL
    + "<call><f={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
    + "<p={{ k }}>{{ v }}</p>{% endfor %}</f></call>{% endfor %}",
}
CALL_TEMPLATES["thinking"] = CALL_TEMPLATES["tagged"]


def build_template(family):
    if family == "base":
        return None
    body = "{{ m.content }}"
    if family in CALL_TEMPLATES:
        body += (
            "{% if m.tool_calls %}"
            + CALL_TEMPLATES[family].replace("KEY", "arguments")
            + "{% endif %}"
        )
    if family == "thinking":
        body = "{{ '<think>\n\n</think>\n\n' if m.role == 'assistant' else '' }}" + body
    return (
        ("{{ tools | tojson if tools else '' }}" if family in CALL_TEMPLATES else "")
        + "{% for m in messages %}<|turn|>{{ m.role }}:"
        + body
        + END
        + "{% endfor %}{{ '<|turn|>assistant:' if add_generation_prompt else '' }}"
    )


class FakeModel:
    """A tokenizer of one family, and a replacement for the engine's decode loop."""

    def __init__(self, family):
        # Tokens that span syntax boundaries, as a real vocabulary's do.
        merges = [(">", "["), ('"', "}"), ('"}', "}"), ("}", ","), ("{", '"'), ("}", "]")]
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        special = ["<|turn|>", "<call>", "</call>", "[CALLS]", "[ARGS]"]
        special += ["<think>", "</think>"] if family == "thinking" else []
        backend.add_special_tokens([END, *special])
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)
        self.tokenizer.chat_template = build_template(family)
        self.end_token = self.tokenizer.eos_token_id
        vocab_size = len(self.tokenizer) + 5
        self.builder = FormatBuilder(self.tokenizer, vocab_size, frozenset({self.end_token}))

    def build_format(self, messages=({"role": "user", "content": "Go"},), **fields):
        return self.builder.build_format(Request.build(messages=messages, **fields))

    def render_prompt(self, reply_format):
        return self.tokenizer.apply_chat_template(
            reply_format.messages, tools=reply_format.tools, tokenize=False
        )

    def is_accepted(self, reply_format, text):
        """Whether the grammar allows `text` and an end token, or forces the end on the way."""
        grammar = reply_format.create_grammar()
        for token in [*self.tokenizer.encode(text), self.end_token]:
            mask = grammar.get_allowed_mask()
            if not mask[token]:
                return mask.sum() == 1 and bool(mask[self.end_token])
            grammar.accept_token(token)
        return True

    def sample_reply(self, reply_format, seed, max_tokens=300):
        """Return text of random allowed tokens, and whether `max_tokens` truncated it."""
        rng, grammar, tokens = random.Random(seed), reply_format.create_grammar(), []
        while len(tokens) < max_tokens:
            token = int(rng.choice(np.flatnonzero(grammar.get_allowed_mask())))
            if token == self.end_token:
                return self.tokenizer.decode(tokens), False
            grammar.accept_token(token)
            tokens += [token, *(grammar.take_forced_tokens() if seed % 2 else ())]
        return self.tokenizer.decode(tokens), True

    def parse_reply(self, reply_format, chunks, is_truncated=False):
        """Return the text and the (name, arguments) pairs that the parser finds in `chunks`."""
        parser, text, calls = reply_format.create_parser(), "", []
        deltas = [delta for chunk in chunks for delta in parser.feed(chunk)]
        for delta in deltas + parser.finish(is_truncated):
            if isinstance(delta, TextDelta):
                text += delta.text
            elif not isinstance(delta, ToolCallDelta):
                continue
            elif delta.name:
                assert delta.id and delta.index == len(calls)
                calls.append([delta.name, delta.arguments])
            else:
                calls[delta.index][1] += delta.arguments
        return text, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.fixture(scope="session")
def get_model():
    return functools.cache(FakeModel)


@pytest.fixture(scope="session")
def model(get_model):
    """A model whose chat template has no tool syntax."""
    return get_model("plain")
