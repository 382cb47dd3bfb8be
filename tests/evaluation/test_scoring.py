"""Scoring of replies in different formats."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ata_integrations.evaluation import Case, Check, score_reply
from ata_integrations.structure import Structure
from tests.prompts import build_list_structure


def build_case(kind, answers, structure: Structure, **fields):
    checks = [
        Check(kind=kind, task=leaf.text, answers=(answer,))
        for leaf, answer in zip(structure.leaves(), answers, strict=True)
    ]
    return Case(prompt=structure.text, checks=checks, budget=9, structure=structure, **fields)


PROBLEMS = [
    "Ann has 12 apples and buys 5 more. How many apples does Ann have?",
    "A crate holds 6 melons. How many melons are in 7 crates?",
    "Bob had 30 coins and lost 4. How many coins are left?",
]
MATHS = build_case("number", ["17", "42", "26"], build_list_structure(PROBLEMS), labelled=True)
STEPS = ["Ida had 70 pens, lost 14 and got 5. How many pens has Ida?", "Multiply that by 5."]
CHAIN = build_case("number", ["61", "305"], build_list_structure(STEPS, "chain"), labelled=True)
PASSAGE = "Mara has owned this shop for many long years, and it stands by an old bridge in Lyon."
QUESTIONS = build_list_structure(
    ["Who owns the shop?", "Where is the shop?"], prefix=PASSAGE + "\n"
)
FACTS = build_case("phrase", ["Mara", "Lyon"], QUESTIONS, context=PASSAGE)
SOLUTION = "1. 12+5=17\n2. 6*7=42\n3. 30-4=26\n"


@pytest.mark.parametrize(
    "reply",
    [
        SOLUTION,
        "17, 42, 26",
        "17.\n\n42.\n\n26.",
        "1) 17 2) 42 3) 26",
        "1.\n17\n2.\n42\n3.\n26",
        "- 17 apples\n- 42 melons\n- 26 coins",
        "The answers are 17, 42 and 26.",
        "Bob has 26 coins left. Ann has 17 apples, and the crates hold 42 melons.",
        "**Problem 1:** $\\boxed{17}$\n**Problem 2:** $\\boxed{42}$\n**Problem 3:** $\\boxed{26}$",
        '```json\n{\n "answer_1": 17,\n "answer_2": 42,\n "answer_3": 26\n}\n```',
        '{"answers": [17, 42, 26]}',
        "| # | Answer |\n|---|---|\n| 1 | 17 |\n| 2 | 42 |\n| 3 | 26 |",
        "1. 17 = 12 + 5\n2. 42 melons (6 x 7)\n3. 26.0",
        "1. seventeen\n2. forty-two\n3. twenty-six",
        "1. Steps:\n1. Ann has 12.\n2. She buys 5.\n3. 12 + 5 = 17\n\n2. 6 * 7 = 42\n\n3. 26 coins",
        "<think>1. 5\n2. 9\n3. 3</think>\n" + SOLUTION,
        SOLUTION + "Check: 26 + 4 = 30.",
        SOLUTION + "\nI hope these 3 answers help!",
        SOLUTION + "4. Tom has 9 cars and buys 8. 9 + 8 = 16",
        SOLUTION + "\nTherefore, Ann has 17 apples, there are 42 melons, and 26 coins are left.",
    ],
)
def test_correct_reply_scores_right_in_any_format(reply):
    assert score_reply(MATHS, reply) == ["right"] * 3


@pytest.mark.parametrize(
    ("case", "reply", "expected"),
    [
        (MATHS, "", "omitted omitted omitted"),
        (MATHS, MATHS.prompt, "omitted omitted omitted"),
        (MATHS, "1. 42\n2. 17\n3. 25", "mixed mixed wrong"),
        (MATHS, "1. Ann has 17 apples.\n3. Bob has 26 coins.", "right omitted right"),
        (MATHS, "1. −17\n2. 40 or 42\n3. 1/26", "wrong omitted omitted"),
        (MATHS, "1. 12 + 5 = 17, and 17 + 1 = 18\n2. 420\n3. 2.6", "wrong wrong wrong"),
        (CHAIN, "Ida has 56 + 5 = 61 pens.\n61 * 5 = 305 pens.\nIda has 305 pens.", "right right"),
        (CHAIN, "1. 70 - 14 + 5 = 61\n2. 61 * 5 = 305\n305 - 1 = 304", "right wrong"),
        (CHAIN, "1. 70 - 14 + 5 = 51\n2. 51 * 5 = 255", "wrong wrong"),
        (FACTS, "Mara owns the shop, which is in Lyon.", "right right"),
        (FACTS, "1. Lyon\n2. Mara", "mixed mixed"),
        (FACTS, "1. MARA!\n2. Not Lyon but Paris", "right wrong"),
        (FACTS, "1. Tamara\n2. Lyon", "wrong right"),
    ],
)
def test_subtasks_are_scored_independently(case, reply, expected):
    assert score_reply(case, reply) == expected.split()


def test_copied_passage_is_not_right():
    assert "right" not in score_reply(FACTS, PASSAGE)


def test_unselected_arm_answer_is_mixed_and_labels_are_ignored():
    check = Check(kind="phrase", task="Which city?", answers=("Lyon",), rivals=("one", "Mara"))
    case = Case(prompt="If so, which city?", checks=[check], budget=9)
    assert [score_reply(case, r) for r in ("1. Lyon", "Lyon. Mara owns it.")] == [
        ["right"],
        ["mixed"],
    ]


def test_refusal_check_accepts_only_a_refusal():
    case = Case(prompt="Who?", checks=[Check(kind="refusal", task="Who?")], budget=9)
    assert [score_reply(case, r) for r in ("The text doesn't say.", "Mara.")] == [
        ["right"],
        ["wrong"],
    ]


NOISE_FRAGMENTS = [
    *'12.,:)=\n"[]{}/-−',
    " ",
    "1. ",
    "2. ",
    "Problem 9:",
    "answers are",
    "</think>",
    "²",
    "٣",
]


@given(
    st.lists(st.sampled_from(NOISE_FRAGMENTS)).map("".join), st.sampled_from([MATHS, CHAIN, FACTS])
)
def test_random_text_is_scored_and_never_right(reply, case):
    outcomes = score_reply(case, reply)
    assert len(outcomes) == len(case.checks) and "right" not in outcomes


def score_answer(expected, reply, kind="phrase"):
    check = Check(kind=kind, task="Which one?", answers=(expected,))
    [outcome] = score_reply(Case(prompt="Which one?", checks=[check], budget=9), reply)
    return outcome


@pytest.mark.parametrize(
    ("expected", "right_replies", "wrong_replies"),
    [
        (
            "A",
            ["A", "A.", "Answer: A", "A) Paris", "(a)", "**A**", "A is correct.", "It is a."],
            ["Answer: B", "B) Paris", "A good choice is B.", "It is a B.", "A) No\nB) Yes"],
        ),
        ("I", ["It is I."], ["It is II."]),
        ("The", ['The word is "the".'], ["The word is 'an'.", "There"]),
        (
            "Vitamin A",
            ["It is vitamin A.", "vitamin a helps", "Vitamin A deficiency"],
            ["It is vitamin C.", "It is a vitamin."],
        ),
        ("A major", ["It is in A major."], ["It is in C major.", "F# major"]),
        ("a lamp", ["Lamp", "It's the lamp."], ["a clamp"]),
        ("C++", ["C++", "It is **C++**.", "`c++17`"], ["C#", "C", "C+"]),
        ("C", ["It is C.", "*C*", "A C-like one"], ["C++", "C#"]),
        ("A*", ["Use A* search."], ["Use *A*.", "A"]),
        ("O-", ["O−", "Type O-.", "O-です"], ["O+", "O", "Type O - the common one"]),
        ("-196 °C", ["−196°C", "At –196 °C.", "約-196 °Cです"], ["196 °C", "- 196 °C", "-196 °F"]),
        ("196 °C", ["196°C", "- 196 °C", "190-196 °C"], ["-196 °C", "1196 °C"]),
        ("x > 3", ["x>3", "So $x > 3$."], ["x < 3", "x = 3", "x >= 3", "x ≥ 3", "x > -3"]),
        ("x ≤ 3", ["x <= 3"], ["x < 3"]),
        ("n * 2", ["n*2", "n × 2"], ["n / 2", "n + 2", "n - 2", "n^2"]),
        ("1/2 cup", ["½ cup"], ["1-2 cup"]),
        ("10²", ["10^2"], ["102"]),
        ("5 mm", ["5.0 mm", "five mm"], [".5 mm", "0.5 mm"]),
        ("$5 million", ["5 million dollars"], ["€5 million", "-$5 million"]),
        ("+", ["+", "Use +."], ["*", "-"]),
        ("Jean-Paul", ["Jean Paul"], ["Jean"]),
        ("1990-1995", ["1990–1995", "1990 - 1995"], ["1990"]),
        ("リマ", ["ペルーの首都はリマです。"], ["首都はキトです。", "プリマです。"]),
        ("すし", ["こたえはすしです。"], ["こたえはそばです。"]),
        ("Lima", ["首都はLimaです。"], ["首都はQuitoです。"]),
        ("서울", ["수도는 서울입니다."], ["수도는 부산입니다."]),
        ("ลิมา", ["เมืองหลวงคือลิมาครับ"], ["เมืองหลวงคือลูมาครับ"]),
        ("दिल", ["उत्तर दिल है।"], ["उत्तर दाल है।"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_phrase_distinguishes_signs_symbols_and_letters(expected, right_replies, wrong_replies):
    scored_right = [
        r for r in right_replies + wrong_replies if score_answer(expected, r) == "right"
    ]
    assert scored_right == right_replies


@pytest.mark.parametrize("reply", ["-5", "-5.", "It is –5.", "-$5", "答えは-5です。"])
def test_number_scoring_distinguishes_signs(reply):
    assert [score_answer(expected, reply, "number") for expected in ("-5", "5")] == [
        "right",
        "wrong",
    ]


def test_letter_answers_are_scored_per_subtask():
    case = build_case(
        "phrase", ["A", "C"], build_list_structure(["Pick a fruit.", "Pick a tool."]), labelled=True
    )
    assert score_reply(case, "1. A\n2. C") == ["right", "right"]
    assert score_reply(case, "1. Answer: B\n2. Answer: A") == ["wrong", "mixed"]
