import pytest
from hypothesis import given
from hypothesis import strategies as st

from ata_integrations.structure.segmenter import split_sentences
from ata_integrations.structure.tokens import MAX_TOKEN_COUNT, encode_conversation
from tests.structure.helpers import tokenize_words

ITEMS = st.lists(
    st.sampled_from(["Who wrote Emma?", "Tom has 3 cats. How many legs?", 'Define "tin"', "Sing."]),
    min_size=2,
    max_size=6,
)
LABEL_FORMATS = st.sampled_from(
    ["{n}.", "{n})", "({c})", "{c})", "Q{n}:", "**Task {n}:**", "-", "•"]
)
PASSAGE = "The ferry left at nine and arrived late. " * 400


def encode_text(text, history=(), **keywords):
    return encode_conversation(history, text, split_sentences(text), tokenize_words, **keywords)


def format_list(items, label_format, line_ending):
    labels = (label_format.format(n=n + 1, c="abcdef"[n]) for n in range(len(items)))
    return line_ending.join(["Answer these:", *map("{} {}".format, labels, items, strict=True)])


@given(
    ITEMS, LABEL_FORMATS, st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from([str, str.upper])
)
def test_labels_case_and_line_endings_do_not_change_tagger_input(
    items, label, line_ending, convert
):
    expected = encode_text(format_list(items, "{n}.", "\n"))
    actual = encode_text(convert(format_list(items, label, line_ending)))
    assert (actual.ids, actual.features) == (expected.ids, expected.features)


@pytest.mark.parametrize("template", ["{0}\n{1}", "{1}\n{0}", "{1}\n{0}\n{1}"])
def test_long_context_is_abridged_but_questions_are_read(template):
    text = template.format("Why was it late?", PASSAGE)
    tokens = encode_text(text)
    assert len(tokens.ids) < 500
    assert (start := text.index("Why"), start + 3) in tokens.ranges
    assert tokens.is_message_complete


def test_unread_list_items_are_reported():
    tokens = encode_text("- a short item\n" * 2000)
    assert len(tokens.ids) < MAX_TOKEN_COUNT + 20
    assert not tokens.is_message_complete


@pytest.mark.parametrize(
    ("role", "is_complete"), [("system", False), ("user", False), ("tool", True)]
)
def test_unread_instructions_in_history_are_reported(role, is_complete):
    assert encode_text("Why?", [(role, PASSAGE)]).is_history_complete == is_complete


def test_lone_surrogate_is_tokenized():
    assert len(encode_text("a \ud800 b").ids) == 4
