"""True structures for the quick tests, which run without the trained tagger."""

from dataclasses import replace

from ata_integrations.structure import identifier
from ata_integrations.structure.annotations import Annotation

_TAGS_BY_TEXT = {}
_CONSTRAINTS = set()


def annotate(markup):
    """Return the plain text of ``markup``. In quick tests, `identify` then finds its tags."""
    annotation = Annotation.parse(markup)
    _TAGS_BY_TEXT[annotation.text] = annotation.tags
    return annotation.text


def annotate_list(*subtasks):
    """Return a numbered list of independent ``subtasks``."""
    return annotate("\n".join(f"{n}. <t>{text}</t>" for n, text in enumerate(subtasks, 1)))


def annotate_constraint(text):
    """Return ``text``. In quick tests, it then constrains the reply from any earlier turn."""
    _CONSTRAINTS.add(text)
    return text


def patch_tagger(monkeypatch):
    """Tag the annotated texts as annotated, and all others by layout."""
    tag_conversation = identifier.tag_conversation

    def tag_annotated(text, history, sentences, method):
        if text not in _TAGS_BY_TEXT or any(sentence.is_data for sentence in sentences):
            return tag_conversation(text, history, sentences, method)
        tags = _TAGS_BY_TEXT[text]
        is_constrained = any(rule in content for _, content in history for rule in _CONSTRAINTS)
        return replace(tags, constraint_probability=1.0) if is_constrained else tags

    monkeypatch.setattr(identifier, "tag_conversation", tag_annotated)
