from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ata_integrations.structure.segmenter import Boundary, find_enclosed_ranges, split_sentences
from tests.structure.helpers import FUZZED_PROMPTS


def get_texts(text, data_ranges=()):
    return [text[s.start : s.end] for s in split_sentences(text, data_ranges)]


def get_labels(text):
    return [text[slice(*s.item.label)] for s in split_sentences(text) if s.item]


@pytest.mark.parametrize(
    "expected",
    [
        ["Who wrote Faust?", "When?"],
        ["J. R. Tolkien paid $3.50, e.g. in cash.", "Why?"],
        ['She said "stop."', "Did he?"],
        ["What is f(x) when x is in [-2; +1]?"],
        ["Open example.com/a?b=1 now!!", "Then wait...", "Done."],
    ],
)
def test_sentences_are_split_at_terminal_punctuation(expected):
    assert get_texts(" ".join(expected)) == expected


def test_chinese_sentences_need_no_space():
    assert get_texts("写一首诗。“好吗？”再翻译") == ["写一首诗。", "“好吗？”", "再翻译"]


@pytest.mark.parametrize(
    "labels",
    [
        *(["1.", "2."], ["1)", "2)"], ["(a)", "(b)"], ["A.", "B."], ["i.", "ii."], ["[1]", "[2]"]),
        *(["Q1:", "Q2:"], ["**Problem 1:**", "**Problem 2:**"], ["Frage 7)", "Frage 8)"]),
        *(["#1:", "#2:"], ["### Part A\n", "### Part B\n"], ["1.", "1."], ["1 -", "2 -"]),
        *(
            ["①", "②"],
            ["一、", "二、"],
            ["第1题：", "第2题："],
            ["-", "-"],
            ["•", "•"],
            ["- [ ]", "*"],
        ),
    ],
)
def test_list_labels_are_excluded_from_sentences(labels):
    text = f"{labels[0]} Name a river.\n{labels[1]} Name a city."
    assert get_texts(text) == ["Name a river.", "Name a city."]
    assert get_labels(text) == [label.strip() for label in labels]


@pytest.mark.parametrize("labels", [["a)", "b)"], ["(1)", "(2)"], ["1.", "2."], ["Q1:", "Q2:"]])
def test_inline_labels_split_a_line(labels):
    text = f"Name these: {labels[0]} a river; {labels[1]} a city"
    assert (get_labels(text), get_texts(text)) == (labels, ["Name these:", "a river;", "a city"])


@pytest.mark.parametrize(
    "text",
    [
        "Tom has 1. Ann has 2. Who has more?",
        "Room 4: what is it for?",
        "Compute f(a) + g(b) for a = 1.",
        "-5 is negative.\n-7 too.",
        "1.5 litres are left.\n2.5 are gone.",
    ],
)
def test_numbers_in_prose_are_not_labels(text):
    assert get_labels(text) == []


def test_numbers_that_end_sentences_in_list_items_are_not_labels():
    expected = ["Tom has 2.", "How many?", "Ann has 1.", "Why?"]
    assert get_texts("1. Tom has 2. How many?\n2. Ann has 1. Why?") == expected


def test_fenced_code_and_data_ranges_are_single_data_sentences():
    text = "Fix this.\n```\n1. a?\n2. b?\n```\nWhy? Who? How?"
    sentences = split_sentences(text, [(text.index("Why"), text.index(" How"))])
    assert [s.is_data for s in sentences] == [False, True, True, False]
    assert not any(sentence.item for sentence in sentences)


def test_enclosed_ranges_cover_quotations_and_paired_tags():
    text = 'a "b" <ticket id=1>c</ticket> d <br> “e”\n> f\ng """h\ni""" j'
    assert [text[a:b] for a, b in find_enclosed_ranges(text)] == [
        *('"b"', "<ticket id=1>c</ticket>", "“e”", "> f", '"""h\ni"""')
    ]


def test_boundaries_distinguish_sentences_lines_and_paragraphs():
    boundaries = [sentence.boundary for sentence in split_sentences("Aa. Bb.\r\nCc.\r\n \r\nDd.")]
    assert boundaries == [Boundary.PARAGRAPH, Boundary.SENTENCE, Boundary.LINE, Boundary.PARAGRAPH]


@settings(max_examples=400)
@given(FUZZED_PROMPTS | st.text())
def test_sentences_are_ordered_disjoint_and_stripped(text):
    sentences = split_sentences(text)
    assert all(first.end <= second.start for first, second in pairwise(sentences))
    assert all(piece and piece == piece.strip() for piece in get_texts(text))
