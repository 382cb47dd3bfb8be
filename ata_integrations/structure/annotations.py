"""The markup in which training conversations and test cases are annotated.

A turn follows a line ``@system``, ``@user`` or ``@assistant``; a lone user message needs none.
``<t>`` marks a sub-task, ``<c>`` a condition, ``<e>`` an else marker and ``<g>`` a global
constraint. A tag may have an id, the relations of `Relation`, and the flags ``fallback`` and
``open``::

    <t1>Look up the order.</t> If <c2 needs=1>it is late</c>, <t arm=2>refund it.</t>

A first line ``joint`` marks a constraint on the combined reply that no span states.
"""

import re
from dataclasses import dataclass
from typing import Self

from ata_integrations.structure.tags import RELATIONS, Role, TaggedSpan, Tags, Turn
from ata_integrations.utils.ranges import Range

TAG = re.compile(r"<([tceg])(\d*)((?: [a-z]+(?:=[\d,]+)?)*)>(.*?)</\1>", re.DOTALL)
JOINT_HEADER = "joint\n"
_ROLE_LINE = re.compile(r"^@(system|user|assistant)\n", re.MULTILINE)
_ROLES = {"t": Role.SUBTASK, "c": Role.CONDITION, "e": Role.ELSE}


@dataclass(frozen=True)
class Annotation:
    """A conversation and the true tags of its last user message, ``text``."""

    history: list[Turn]
    text: str
    tags: Tags
    constraint_ranges: list[list[Range]]
    """The global constraints in each turn of ``history``, and then in ``text``."""

    @classmethod
    def parse(cls, markup: str) -> Self:
        """Parse one annotated conversation."""
        first, *fields = _ROLE_LINE.split(markup.removeprefix(JOINT_HEADER))
        turns = list(zip(fields[::2], fields[1::2], strict=True)) or [("user", first)]
        parsed = [(role, *_remove_tags(content.strip("\n"))) for role, content in turns]
        ranges = [[span for span, tag in tags if tag[1] == "g"] for *_, tags in parsed]
        tagged = [(span, tag) for span, tag in parsed[-1][2] if tag[1] != "g"]
        indices = {tag[2]: index for index, (_, tag) in enumerate(tagged)}
        spans, links = [], {}
        for index, (span, tag) in enumerate(tagged):
            attributes = dict(attribute.partition("=")[::2] for attribute in tag[3].split())
            flags = float("fallback" in attributes), float("open" in attributes)
            spans.append(TaggedSpan(*span, _ROLES[tag[1]], 1.0, *flags))
            for relation in RELATIONS:
                for target in filter(None, attributes.get(relation, "").split(",")):
                    links[relation, index, indices[target]] = 1.0
        is_constrained = markup.startswith(JOINT_HEADER) or any(ranges)
        tags = Tags(spans, links, len(spans) > 1, is_constrained, next(iter(ranges[-1]), None))
        return cls([(role, text) for role, text, _ in parsed[:-1]], parsed[-1][1], tags, ranges)


def _remove_tags(markup: str) -> tuple[str, list[tuple[Range, re.Match[str]]]]:
    """Return the plain text, and each tag with the range of its content in that text."""
    text, tags, offset = "", [], 0
    for tag in TAG.finditer(markup):
        text += markup[offset : tag.start()] + tag[4]
        tags.append(((len(text) - len(tag[4]), len(text)), tag))
        offset = tag.end()
    return text + markup[offset:], tags
