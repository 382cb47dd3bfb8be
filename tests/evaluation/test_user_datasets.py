"""Reading of users' CSV and JSON files."""

import contextlib
import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ata_integrations.errors import DataError
from ata_integrations.evaluation import load_cases
from ata_integrations.utils import row_reader

TWO_TASKS = '1. What is 1000 plus 234.5?\n2. Who wrote "Faust", the play?'
HEADER = ["prompt", "answer 1", "answer 2"]
ROWS = [[TWO_TASKS, "1234.5", "Goethe|J. W. G."], ["What is 7 minus 10 in Málaga?", "-3", ""]]
EXPECTED = [
    (TWO_TASKS, [("number", ("1234.5",)), ("phrase", ("Goethe", "J. W. G."))]),
    (ROWS[1][0], [("number", ("-3",))]),
]
OBJECTS = [
    {"prompt": TWO_TASKS, "answers": [1234.5, ["Goethe", "J. W. G."]]},
    {"Prompt": ROWS[1][0], "Answer 1": -3, "Answer 2": float("nan")},
]


def format_csv(rows=(HEADER, *ROWS), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def format_list_cells(*cells):
    return format_csv([["prompt", "answers"], *zip([row[0] for row in ROWS], cells, strict=True)])


@pytest.fixture
def read_cases(tmp_path):
    def read_content(content, name="cases.csv"):
        (path := tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
        return load_cases([path])

    return read_content


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", format_csv()),
        ("bom.CSV", "\ufeff" + format_csv()),
        ("semicolons.csv", format_csv(delimiter=";")),
        ("hint.csv", "sep=;\n" + format_csv(delimiter=";")),
        ("tabs.txt", format_csv(delimiter="\t")),
        ("windows.csv", format_csv(lineterminator="\n").replace("\n", "\r\n")),
        ("mac.csv", format_csv(lineterminator="\n").replace("\n", "\r")),
        ("quoted.csv", format_csv(quoting=csv.QUOTE_ALL)),
        ("title.csv", format_csv([["My prompts", "", ""], [], HEADER, *ROWS])),
        ("gaps.csv", format_csv([HEADER, ["", "", ""], ROWS[0], [], HEADER, ROWS[1], [" "]])),
        ("case.csv", format_csv([[" Prompt", "ANSWER_1 ", "Answer2"], *ROWS])),
        ("index.csv", format_csv([["", *HEADER, ""], *([n, *r, ""] for n, r in enumerate(ROWS))])),
        ("order.csv", format_csv(row[::-1] for row in (HEADER, *ROWS))),
        ("money.csv", format_csv().replace("1234.5", '"$1,234.5"').replace("-3", "−€3")),
        ("wide.csv", format_csv().replace("1234.5", "１２３４．５").replace("-3", "－３")),
        ("pandas.csv", format_csv([["prompt", "answer", "answer.1"], *ROWS])),
        ("dots.csv", format_csv([["User Prompt", "answer.1", "Answer #2"], *ROWS])),
        ("json-list.csv", format_list_cells('[1234.5, ["Goethe", "J. W. G."]]', "[-3]")),
        ("python-list.csv", format_list_cells("[1234.5, ['Goethe', 'J. W. G.']]", "['-3']")),
        ("numpy-list.csv", format_list_cells("['1234.5'\n 'Goethe|J. W. G.']", "-3")),
        ("list-in-2.csv", format_csv([HEADER, [*ROWS[0][:2], "['Goethe', 'J. W. G.']"], ROWS[1]])),
        ("lines.jsonl", "\n\n".join(map(json.dumps, OBJECTS))),
        ("array.json", "\ufeff" + json.dumps(OBJECTS, indent=2)),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_file_variants_give_identical_cases(read_cases, name, content):
    cases = read_cases(content, name)
    assert [(c.prompt, [(k.kind, k.answers) for k in c.checks]) for c in cases] == EXPECTED
    assert cases[0].checks[0].task == "What is 1000 plus 234.5?"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", format_csv().encode("cp1252"), r"not UTF-8 text \(line 4\)"),
        ("a.csv", format_csv().encode("utf-16"), "not UTF-8"),
        ("a.xlsx", b"PK\3\4", "Export its sheet as CSV"),
        ("a.csv", "", "needs a header"),
        ("a.csv", format_csv([HEADER]), "no prompts"),
        ("a.csv", "prompt,answer,answer\nHi,1,2", "two columns named 'answer'"),
        ("a.csv", "prompt,answer\nHi, you,1", "line 2 has more cells"),
        ("a.csv", 'prompt,answer\nHi,1\n"Open,2\n', "line 3, is not valid CSV"),
        ("a.csv", format_csv([HEADER, ROWS[0], ["Hi", "", "2"]]), "line 4 leaves answer 1 empty"),
        ("a.csv", "prompt,answer\nHi,1\nHi,2", "line 3 repeats the prompt of .* line 2"),
        ("a.csv", "prompt,answer 1,answer 3\nHi,1,3", "leaves answer 2 empty"),
        ("a.csv", "prompt,answer 1,answer.1\nHi,1,2", "second column for 'answer1'"),
        ("a.csv", "prompt,answer,system,System Prompt\nHi,1,A,B", "second column for 'system'"),
        ("a.csv", 'prompt,answer\nHi,"[0, 1]"', "list or literal text"),
        ("a.csv", 'prompt,answers\nHi,"[Lima, 42]"', "list or literal text"),
        ("a.csv", "prompt,answers\nHi,{'text': ['Lima']}", "expected text or a number"),
        ("a.jsonl", '{"prompt": "Hi", "answer": 1, "system": ["A"]}', "must be text"),
        *(
            ("a.csv", f"prompt,answer 1,answer 2\nHi,1,{cell}", "missing or failed value")
            for cell in ("NaN", "NA", "#N/A", "#DIV/0!", "#NAME?")
        ),
        ("a.csv", "prompt,result\nHi,1", "no answers"),
        ("a.csv", "prompt;answer\nHi;1,234", "thousands or a fraction"),
        ("a.csv", "prompt;answer\nHi;1.234", "thousands or a fraction"),
        *(
            ("a.tsv", f"prompt\tanswer\nHi\t{number}", "plain digits")
            for number in ("12,5", "0,500", "1.234,5", "1 234", "1'234", "1.2E+11", "(12)")
        ),
        ("a.jsonl", '{"prompt": "Hi", "answer": 1}\n{"prompt"', "line 2 is not valid JSON"),
        ("a.jsonl", '{"prompt": "Hi", "answer": 1, "answer": 2}', "key 'answer' twice"),
        ("a.jsonl", '{"prompt": "\\ud83d", "answer": 1}', "surrogate"),
        ("a.jsonl", '{"prompt": "Hi", "answer": true}', "text or a number"),
        ("a.jsonl", '{"prompt": "Hi", "answers": [1, 2], "tasks": ["x"]}', "2 answers but 1"),
        ("a.json", "[1]", "item 1 is not a JSON object"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", '[{"main_id": 1}]', "ComplexBench"),
    ],
    ids=lambda value: ascii(value)[-24:],
)
def test_invalid_or_ambiguous_file_is_rejected_with_cause(read_cases, name, content, cause):
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        read_cases(content, name)


def test_oversized_file_is_rejected(read_cases, monkeypatch):
    monkeypatch.setattr(row_reader, "MAX_FILE_MEGABYTES", 1)
    with pytest.raises(DataError, match="limit of 1 MB"):
        read_cases(b" " * (2**20 + 1))


def test_task_avoid_and_system_columns_are_read(read_cases):
    [case] = read_cases(
        "prompt,task,answer,avoid,system\nIf A then B,Do B,Paris,Rome|Oslo,Be brief"
    )
    assert (case.checks[0].task, case.checks[0].rivals) == ("Do B", ("Rome", "Oslo"))
    assert [(m.role, m.content) for m in case.history] == [("system", "Be brief")]


def test_complexbench_checks_keep_dependencies(read_cases):
    questions = [
        {"point_id": 7, "question": "Polite?", "dep": []},
        {"point_id": 9, "question": "Short?", "dep": [7]},
    ]
    row = {"main_id": 1, "instruction": "写", "category": "Chain_2", "scoring_questions": questions}
    [case] = read_cases(json.dumps([row]), "bench.json")
    assert (case.family, case.size) == ("chain", 2)
    assert [check.arguments["needs"] for check in case.checks] == [[], [0]]


CELLS = st.text('ab1.,;|"\n\r\t -é', max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | CELLS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(CELLS, inner, max_size=1),
    max_leaves=4,
)
KEYS = st.sampled_from(["answers", "answer 2", "task", "avoid", "system", "main_id", "prompt"])


@given(st.lists(CELLS, max_size=6), st.dictionaries(KEYS, VALUES, max_size=3))
def test_arbitrary_content_gives_cases_or_data_error(tmp_path_factory, cells, row):
    directory = tmp_path_factory.getbasetemp()
    contents = {
        "fuzz.csv": "prompt,answer\n" + ",".join(cells),
        "fuzz.jsonl": json.dumps({"prompt": "Hi", "answer": 1} | row),
    }
    for name, content in contents.items():
        (directory / name).write_text(content, encoding="utf-8")
        with contextlib.suppress(DataError):
            assert all(case.prompt and case.checks for case in load_cases([directory / name]))


@pytest.mark.parametrize("column", ["System Prompt", "system_message", "systemInstruction"])
def test_system_column_aliases_are_read(read_cases, column):
    [case] = read_cases(f"prompt,answer,{column}\nHi,1,Be brief")
    assert [(m.role, m.content) for m in case.history] == [("system", "Be brief")]


def test_bracketed_text_can_be_a_literal_answer(read_cases):
    [case] = read_cases(format_csv([HEADER, ["Hi", "[sic]", '["[0, 1]"]']]))
    assert [check.answers for check in case.checks] == [("[sic]",), ("[0, 1]",)]


def test_unknown_columns_are_named_in_a_warning(read_cases, caplog):
    read_cases("prompt,answer,answer b,notes\nHi,1,2,3")
    assert "ignoring the columns ['answer b', 'notes']" in caplog.text
