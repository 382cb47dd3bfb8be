"""Byte-level tokenizers whose chat templates behave like those of current model families."""

from dataclasses import dataclass

from tests.tiny import make_tokenizer

TOOL_LIST = "{{ tools | tojson if tools else '' }}"
FIRST_SYSTEM = "{{ messages[0].content if messages[0].role == 'system' else '' }}"
CHATML_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
CHATML_GENERATION_PROMPT = "{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
FOR_EACH_CALL = "{% for call in m.tool_calls or [] %}{% set f = call.function %}"
XML_CALLS = (
    FOR_EACH_CALL + "{{ '' if loop.first else '\n' }}<tool_call>\n<function={{ f.name }}>\n"
    "{% for key, value in f.arguments.items() %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}"
)
XML_TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


@dataclass(frozen=True)
class Family:
    """A template, its added tokens, and the text that its model generates."""

    template: str
    special_tokens: list[str]
    plain_tokens: list[str]
    call: str
    """A call of `add` with `a=1`."""
    reasoning: str = ""
    """A reasoning block with the placeholder `{}`."""
    answer: str = "{}"
    """An answer after reasoning."""
    end_token: str = "<|im_end|>"

    def make_tokenizer(self):
        tokenizer = make_tokenizer(self.template)
        tokenizer.add_tokens(self.special_tokens, special_tokens=True)
        tokenizer.add_tokens(self.plain_tokens)
        tokenizer.eos_token = self.end_token
        return tokenizer


FAMILIES = {
    # Reads only the first system message, and ignores `tool_calls`.
    "smollm3": Family(
        "{% set is_off = enable_thinking is false or '/no_think' in messages[0].content %}"
        "<|im_start|>system\n" + FIRST_SYSTEM + TOOL_LIST + "{% if tools %}"
        'Format: <tool_call>\n{"name": NAME, "arguments": ARGUMENTS}\n</tool_call>{% endif %}'
        "<|im_end|>\n{% for m in messages if m.role != 'system' %}" + CHATML_TURN + "{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{{ '<think>\n\n</think>\n' if is_off else '' }}{% endif %}",
        [],
        [*XML_TAGS, "<tool_response>", "</tool_response>"],
        '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
        "<think>\n{}\n</think>\n",
    ),
    # Its instructions are part of the default system message. Its tags are ordinary text.
    "granite3": Family(
        "{% if messages[0].role != 'system' %}<|im_start|>system\n"
        "{% if tools %}Start calls with <|tool_call|>.{% elif thinking %}"
        "Use <think></think>, then <response></response>.{% endif %}<|im_end|>\n{% endif %}"
        + TOOL_LIST
        + "{% for m in messages %}"
        + CHATML_TURN
        + "{% endfor %}" + CHATML_GENERATION_PROMPT,
        ["<|tool_call|>"],
        [],
        '<|tool_call|>[{"name": "add", "arguments": {"a": 1}}]',
        "<think>{}</think>",
        "<response>{}</response>",
    ),
    # Rejects a later system message, and opens or closes the reasoning block in the prompt.
    "qwen3.5": Family(
        TOOL_LIST + "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
        "{{ raise_exception('Misplaced system message') }}{% endif %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
        "{{ m.content }}" + XML_CALLS + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}"
        "<|im_start|>assistant\n<think>\n{{ '\n</think>\n\n' if enable_thinking is false else '' }}"
        "{% endif %}",
        [],
        XML_TAGS,
        "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
        "<think>\n{}\n</think>\n\n",
    ),
    # Has reasoning tags in its vocabulary, but does not reason.
    "qwen3-coder": Family(
        TOOL_LIST + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}" + XML_CALLS
        + "<|im_end|>\n{% endfor %}" + CHATML_GENERATION_PROMPT,
        [],
        XML_TAGS,
        "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
    ),
    "gemma4": Family(
        "{{ '<|think|>' if enable_thinking else '' }}" + TOOL_LIST + "{% for m in messages %}"
        "<|turn>{{ m.role }}\n{% if m.reasoning_content %}<|channel>thought\n"
        "{{ m.reasoning_content }}<channel|>{% endif %}{{ m.content }}" + FOR_EACH_CALL
        + "<|tool_call>call:{{ f.name }}{{ '{' }}{% for key, value in f.arguments | dictsort %}"
        "{{ '' if loop.first else ',' }}{{ key }}:{% if value is string %}"
        '<|"|>{{ value }}<|"|>{% else %}{{ value }}{% endif %}{% endfor %}}<tool_call|>{% endfor %}'
        "<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n"
        "{{ '' if enable_thinking else '<|channel>thought\n<channel|>' }}{% endif %}",
        [
            *("<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>"),
            *("<|tool_call>", "<tool_call|>", '<|"|>'),
        ],
        [],
        "<|tool_call>call:add{a:1}<tool_call|>",
        "<|channel>thought\n{}<channel|>",
        end_token="<turn|>",
    ),
    # Has no switch, reads only the first system message, and renders one call per turn.
    "gpt-oss": Family(
        "<|start|>system<|message|>Effort: {{ reasoning_effort or 'medium' }} " + FIRST_SYSTEM
        + TOOL_LIST + "<|end|>{% for m in messages if m.role != 'system' %}{% if m.tool_calls %}"
        "{% if m.content and m.thinking %}{{ raise_exception('Two analyses') }}{% endif %}"
        "{% if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>"
        "{{ m.content or m.thinking }}<|end|>{% endif %}{% set f = m.tool_calls[0].function %}"
        "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        "{{ f.arguments | tojson }}<|call|>{% else %}<|start|>{{ m.role }}"
        "{{ '<|channel|>final' if m.role == 'assistant' else '' }}<|message|>{{ m.content }}<|end|>"
        "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt else '' }}",
        ["<|start|>", "<|message|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|call|>"],
        [],
        '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}',
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
        end_token="<|call|>",
    ),
    # Takes the tools from the system message, and ignores `tools` and `tool_calls`.
    "phi4-mini": Family(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% if m.tools %}"
        "<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt else '' }}",
        ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"],
        ["<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>", "<|tool_response|>"],
        '<|tool_call|>[{"name": "add", "arguments": {"a": 1}}]<|/tool_call|>',
        end_token="<|end|>",
    ),
}  # fmt: skip
REASONING_FAMILIES = [name for name, family in FAMILIES.items() if family.reasoning]
