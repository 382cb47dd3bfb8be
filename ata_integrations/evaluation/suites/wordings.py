"""Templates for generated prompts. Those listed by split occur in only that split.

In an item, `{Task}` starts a sentence and `{task}` continues one; `{label}` and `{if}`
are placeholders for the list label and the condition.
"""

from dataclasses import dataclass

from ata_integrations.evaluation.cases import Split


@dataclass(frozen=True)
class Wording:
    """The templates for one group and its children."""

    name: str
    intro: str
    items: tuple[str, ...]
    """Templates for the first, middle (cycled) and last items, or one template for all."""
    label: str = ""
    """The label template: `{n}` is the number, and `{a}` the letter."""
    separator: str = "\n"
    outro: str = ""

    def get_item_template(self, index: int, count: int) -> str:
        """Return the template of item `index` of `count`."""
        if index in (0, count - 1):
            return self.items[-1 if index else 0]
        middle = self.items[1:-1] or self.items[-1:]
        return middle[(index - 1) % len(middle)]


def _create_list(
    name: str, intro: str, label: str, separator: str = "\n", outro: str = ""
) -> Wording:
    return Wording(name, intro, ("{label} {Task}",), label, separator, outro)


def _create_prose(
    name: str, intro: str, *items: str, separator: str = " ", outro: str = ""
) -> Wording:
    return Wording(name, intro, items, separator=separator, outro=outro)


PARALLEL: dict[Split, tuple[Wording, ...]] = {
    "tune": (
        _create_list("following", "Answer the following {things}.\n", "{n}."),
        _create_prose("also", "", "{Task}", "Also: {Task}", "And finally: {Task}"),
        _create_list("lettered", "Please help me with these {things}:\n", "({a})"),
        _create_list("q-numbers", "", "Q{n}:", "\n\n"),
        _create_list("dashes", "I need answers to each of these:\n", "-"),
        _create_prose("paragraphs", "I have {count} {things}.\n\n", "{Task}", separator="\n\n"),
        _create_list("ask-last", "", "{n})", outro="\nAnswer all of them."),
    ),
    "test": (
        _create_list("homework", "Can you go through these {count} {things} for me?\n\n", "{n}."),
        _create_prose(
            "another", "", "{Task}", "Another one: {Task}", "One more: {Task}", separator="\n"
        ),
        _create_list("named", "Work out each one.\n\n", "{Thing} {n}:"),
        _create_list("bare-list", "", "{n}.", "\n\n"),
        _create_prose(
            "ordinals",
            "A few {things} for you. ",
            "First: {Task}",
            "Second: {Task}",
            "Third: {Task}",
            "Next: {Task}",
            "Last: {Task}",
        ),
        _create_list(
            "letters", "Here are some {things} from my worksheet.\n", "{a})", outro="\nThanks!"
        ),
        _create_list("stars", "Give me the answer to every item below.\n", "*"),
        _create_list("numbered-short", "{Things}:\n", "{n})"),
    ),
}

PARALLEL_PROSE: dict[Split, tuple[Wording, ...]] = {
    "tune": (
        _create_prose("plain", "", "{Task}"),
        _create_prose("besides", "", "{Task}", "Besides that, {task}", "And {task}"),
    ),
    "test": (
        _create_prose("curious", "I'm curious about a few things. ", "{Task}", outro=" Thanks."),
        _create_prose("as-well", "", "{Task}", "Also, {task}", "Oh, and {task}"),
        _create_prose("unrelated", "", "{Task}", "On another topic, {task}", "Lastly, {task}"),
    ),
}
"""Parallel questions in one paragraph, without labels."""

REST = _create_list(
    "rest",
    "",
    "Q{n}:",
    "\n\n",
    "\n\n\nAnswer the above questions one by one. "
    "Remember to put your final answer within \\boxed{}.",
)
"""The layout and instruction of the REST benchmark (Pan et al., 2025)."""
LAYOUTS = (
    REST,
    _create_list("numbered", "", "{n}.", outro="\n\nShow the working for each."),
    _create_list("lettered", "", "{a})"),
    _create_list("bullets", "From tonight's worksheet:\n", "•"),
    _create_prose("paragraphs", "", "{Task}", separator="\n\n"),
    _create_list("bold", "Go in order and box every result.\n\n", "**{Thing} {n}.**", "\n\n"),
    Wording("headings", "", ("{label}\n{Task}",), "### Exercise {n}", "\n\n"),
    _create_list("inline", "pls solve: ", "({n})", " "),
)
PROSE = _create_prose("prose", "", "{Task}")

CHAIN: dict[Split, tuple[Wording, ...]] = {
    "tune": (
        _create_prose(
            "first-then", "", "First, {task}", "Then {task}", "Next, {task}", "Finally, {task}"
        ),
        _create_list("in-order", "Do these steps in order:\n", "{n}."),
        _create_prose("after-that", "", "{Task}", "After that, {task}", "Then {task}"),
        _create_list("steps", "", "Step {n}:"),
        _create_list("dash-steps", "Follow the instructions one by one.\n", "-"),
    ),
    "test": (
        _create_prose(
            "begin",
            "",
            "To begin with, {task}",
            "Once you have that, {task}",
            "From there, {task}",
            "Last of all, {task}",
        ),
        _create_list("builds", "Each part builds on the one before it.\n", "{a})"),
        _create_prose(
            "now", "", "{Task}", "Now {task}", "Then {task}", "To finish, {task}", separator="\n"
        ),
        _create_list("walk", "Walk me through this, giving the result of every step:\n\n", "{n})"),
        _create_prose(
            "stages",
            "I need this done in {count} stages. ",
            "First {task}",
            "Second, {task}",
            "Third, {task}",
            "Then {task}",
            "Lastly, {task}",
        ),
        _create_list("plain-steps", "", "{n}.", outro="\nShow each result."),
    ),
}

BRANCH: dict[Split, tuple[Wording, ...]] = {
    "tune": (
        _create_prose(
            "otherwise",
            "",
            "If {if}, {task}",
            "If {if}, {task}",
            "Otherwise, {task}",
            separator=" ",
        ),
        Wording(
            "dash-arms",
            "Follow the rule that applies:\n",
            ("{label} If {if}, {task}", "{label} If {if}, {task}", "{label} Otherwise, {task}"),
            "-",
        ),
        _create_prose(
            "else",
            "",
            "If {if}, then {task}",
            "Else if {if}, {task}",
            "Else {task}",
            separator="\n",
        ),
        _create_prose("if-not", "", "If {if}, {task}", "Or if {if}, {task}", "If not, {task}"),
    ),
    "test": (
        _create_prose(
            "instead",
            "",
            "If {if}, please {task}",
            "If instead {if}, {task}",
            "Otherwise {task}",
        ),
        Wording(
            "only-one",
            "Do only one of the following.\n",
            ("{label} If {if}: {Task}", "{label} If {if}: {Task}", "{label} Otherwise: {Task}"),
            "{n}.",
        ),
        _create_prose(
            "in-case",
            "",
            "In case {if}, {task}",
            "In case {if}, {task}",
            "In any other case, {task}",
            separator="\n",
        ),
        _create_prose(
            "depends",
            "What I need depends on the facts. ",
            "If {if}, {task}",
            "But if {if}, {task}",
            "If that is not the case, {task}",
        ),
        _create_prose(
            "provided",
            "",
            "Provided that {if}, {task}",
            "If {if}, {task}",
            "Failing that, {task}",
        ),
        _create_prose(
            "lines",
            "",
            "If {if}, I want you to {task}",
            "If {if}, {task}",
            "Otherwise, just {task}",
            separator="\n\n",
        ),
    ),
}

NESTED: dict[str, dict[Split, tuple[Wording, ...]]] = {
    "parallel": {
        "tune": (
            _create_list("both", "Answer both of these: ", "({a})", " "),
            _create_prose("two", "Answer two {things}. ", "{Task}", "Also: {Task}"),
        ),
        "test": (
            _create_list("pair", "Deal with this pair of {things}:\n   ", "-", "\n   ", "\n"),
            _create_prose("each", "Answer each of the next two {things}: ", "{Task}"),
        ),
    },
    "chain": {
        "tune": (_create_prose("then", "", "{Task}", "Then {task}"),),
        "test": (
            _create_prose("afterwards", "", "{Task}", "Afterwards, {task}"),
            _create_prose("having", "", "{Task}", "When you have that, {task}"),
        ),
    },
    "branch": {
        "tune": (_create_prose("if", "", "If {if}, {task}", "Otherwise, {task}"),),
        "test": (
            _create_prose("is-not", "", "If {if}, {task}", "If it is not, {task}"),
            _create_prose("check", "Check your result: ", "if {if}, {task}", "Otherwise {task}"),
        ),
    },
}
"""Wordings for a two-item group nested in another group."""

QUESTION_PREFIXES: dict[Split, tuple[str, ...]] = {
    "tune": ("answer this: ", "answer the following question: "),
    "test": ("tell me this: ", "answer this question: ", "give the answer to this: "),
}
"""Text that precedes a question embedded in a sentence."""

CONTEXT_TEMPLATES: dict[Split, tuple[str, ...]] = {
    "tune": ("Passage: {context}\n\n{body}", "{context}\n\n{body}", "{body}\n\nText: {context}"),
    "test": (
        'Read this text:\n"{context}"\n\n{body}',
        "Context:\n{context}\n\n{body}",
        "Here is what I have. {context}\n\n{body}",
        "{body}\n\nUse this text:\n{context}",
    ),
}
"""Templates that position the passage relative to the instructions."""
