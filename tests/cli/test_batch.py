"""`ata ask --rows` on the tiny model, with scripted predictions where the text matters."""

import csv
import json
import shutil
import signal
from pathlib import Path

import pytest

from ata_integrations.cli.batch_output import BatchOutput
from tests.annotated import annotate
from tests.scripted_engine import wait_until_idle
from tests.tiny import make_model

TEMPLATE = annotate("Text: {text}\n\n1. <t>Who?</t>\n2. <t>Where?</t>")
SCHEMA = {
    "type": "object",
    "properties": {"urgent": {"type": "boolean"}},
    "required": ["urgent"],
    "additionalProperties": False,
}


@pytest.fixture
def run_batch(run_cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(content, *options, template="Say {text}", name="rows.csv"):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        defaults = ["--model", tiny.model, "--dtype", "float32", "--device", "cpu"]
        defaults += ["--temperature", "0", "--max-tokens", "40"]
        return run_cli("ask", template, "--rows", name, *defaults, *options)

    return run_command


def read_output(name="rows.answers.csv", **dialect):
    with open(name, encoding="utf-8-sig", newline="") as file:
        if name.endswith(".jsonl"):
            return [json.loads(line) for line in file]
        return list(csv.DictReader(file, **dialect))


def read_column(column, name="rows.answers.csv"):
    return [row[column] for row in read_output(name)]


def test_output_has_input_columns_and_one_column_per_subtask(run_batch, scripted):
    scripted.replies = {"Who": "Ann.", "Where": "Oslo."}
    result = run_batch(";Text;\n007;a, b;\n", template=TEMPLATE)
    assert read_output(delimiter=";") == [
        {
            "": "007",
            "Text": "a, b",
            "ata_reply": "1. Ann.\n\n2. Oslo.",
            "ata_reply.1": "Ann.",
            "ata_reply.2": "Oslo.",
            "ata_finish_reason": "stop",
            "ata_error": "",
        }
    ]
    assert result.exit_code == 0 and "ata_reply.2: Where?" in result.stderr


@pytest.mark.parametrize("value", ["1. Why?\n2. How?\n3. When?", "{text} {{id}} }", "1", "Who?"])
def test_value_is_neither_subtask_nor_template_syntax(run_batch, scripted, value):
    run_batch(json.dumps({"text": value, "id": 5}), template=TEMPLATE, name="rows.jsonl")
    assert scripted.prompts == [f"Text: {value}\n\n{question}" for question in ("Who?", "Where?")]


def test_questions_in_a_value_leave_a_single_task(run_batch, scripted):
    run_batch('text\n"1. Why?\n2. How?"', template="Translate as {{x}}:\n{ Text }")
    assert list(read_output()[0]) == ["text", "ata_reply", "ata_finish_reason", "ata_error"]


def test_subtask_and_condition_contain_inline_values(run_batch, scripted):
    markup = "If <c1>{a} is wet</c>, <t arm=1>dry {b}.</t> <e2 alt=1>Else</e> <t arm=2>wash it.</t>"
    scripted.probabilities = {"the long coat is wet": 0.99}
    run_batch("a,b\nthe long coat,X", template=annotate(markup))
    assert read_output()[0] | {"ata_reply.1": "Fine.", "ata_reply.2": ""} == read_output()[0]
    assert "dry X." in scripted.prompts[0]


def test_rows_are_batched_and_equal_single_replies_in_input_order(run_batch, tiny, monkeypatch):
    texts = ["a long first row " * 9, "b", "c", "b", *"defg"]
    submit = tiny.submit
    expected = [submit(f"Say {t.strip()}", max_tokens=40, temperature=0).result() for t in texts]
    monkeypatch.setattr(tiny.engine, "capacity", 4)
    runner, batch_sizes = tiny.engine.scheduler.runner, []
    compute_logits = runner.compute_logits
    monkeypatch.setattr(
        runner, "compute_logits", lambda b: batch_sizes.append(len(b)) or compute_logits(b)
    )
    result = run_batch("\n".join(["text", *texts]), "--out", "out.jsonl")
    assert read_column("text", "out.jsonl") == texts
    assert read_column("ata_reply", "out.jsonl") == [answer.text for answer in expected]
    assert max(batch_sizes) > 1
    assert "New replies: 7." in result.stderr and "truncated at the token limit" in result.stderr


def test_failed_rows_have_errors_and_only_they_are_retried(run_batch):
    result = run_batch(f"id,text\n1,a\n2,\n3,{'x' * 200_000}\n4,b", template="{id}: {text}")
    messages = read_column("ata_error")
    assert [bool(error) for error in messages] == [False, True, True, False]
    assert result.exit_code == 1 and f"rows.csv, line 4: {messages[2]}" in result.stderr
    result = run_batch("id,text\n4,b\n1,a\n2,c", template="{id}: {text}")
    assert result.exit_code == 0
    assert "Replaced rows.answers.csv. Rows: 3. New replies: 1." in result.stderr


@pytest.fixture
def sigint_handler():
    """A shell starts a background process with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("sigint_handler")
def test_interrupted_run_cancels_requests_and_resumes(run_batch, scripted, tiny, monkeypatch):
    scripted.replies = {"slow": "x" * 300, "fast": "y"}
    add_reply = BatchOutput.add_reply
    with monkeypatch.context() as patch:
        patch.setattr(
            BatchOutput, "add_reply", lambda *a: (add_reply(*a), signal.raise_signal(signal.SIGINT))
        )
        result = run_batch("text\nslow\nfast", "--max-tokens", "400")
    wait_until_idle(tiny.engine)
    assert result.exit_code == 130 and "resume" in result.stderr
    assert "New replies: 1." in run_batch("text\nslow\nfast", "--max-tokens", "400").stderr
    assert read_column("ata_reply") == ["x" * 300, "y"]


def test_changed_template_schema_setting_or_weights_are_not_reused(run_batch, tiny):
    shutil.copytree(tiny.model, "model")
    Path("schema.json").write_text(json.dumps(SCHEMA))

    def is_generated(*options, **keywords):
        result = run_batch("text\na", "--model", "model", *options, **keywords)
        return "New replies: 1." in result.stderr

    assert [is_generated(), is_generated()] == [True, False]
    assert is_generated(template="Repeat {text}")
    assert is_generated("--schema", "schema.json", "--max-tokens", "40")
    assert is_generated("--no-reasoning")
    assert not is_generated()
    (model := make_model()).lm_head.weight.data.neg_()
    model.save_pretrained("model")
    assert is_generated()


def test_schema_properties_become_columns(run_batch, run_cli, tiny):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    run_batch('{"text": [1], "n": 1.5}', "--schema", "schema.json", name="rows.jsonl")
    [row] = read_output("rows.answers.jsonl")
    assert (row["text"], row["n"]) == ([1], 1.5)
    assert json.loads(row["ata_reply"]) == {"urgent": row["ata_reply.urgent"]}
    options = ["--model", tiny.model, "--dtype", "float32", "--schema", "schema.json"]
    assert list(json.loads(run_cli("ask", "Hi", *options).stdout)) == ["urgent"]


def test_edited_or_unrelated_output_is_not_overwritten(run_batch):
    run_batch("text\na")
    Path("rows.answers.csv").write_text("edited")
    for name, content in [("rows.answers.csv", "edited"), ("rows.csv", "text\na")]:
        assert "Move it" in run_batch("text\na", "--out", name).exit_code
        assert Path(name).read_text() == content


def test_formulas_and_control_characters_stay_text(run_batch, scripted):
    scripted.replies = {"Say": "=A1\x1b[2J"}
    content = "@id,text\n-3.5,+cmd\x07\n1,"
    result = run_batch(content, name="\x1b.csv")
    row = read_output("\x1b.answers.csv")[0]
    assert (row["'@id"], row["text"]) == ("-3.5", "'+cmd\\u0007")
    assert row["ata_reply"] == "'=A1\\u001b[2J"
    assert "\x1b" not in result.stderr
    run_batch(content, "--out", "out.jsonl")
    assert read_column("ata_reply", "out.jsonl") == ["=A1\x1b[2J", None]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffMy Text\r\na, b\r\n\r\n",
        'Export\n\nid,"Name, first",MY_TEXT\n1,x,"a, b"\n,,\nid,"Name, first",MY_TEXT\n',
        'sep=|\n"My\ntext"|\na, b|\n',
    ],
)
def test_file_variants_give_the_same_prompt(run_batch, scripted, content):
    scripted.replies = {"Say a, b!": "Read."}
    run_batch(content, template="Say {my text}!")
    assert read_column("ata_reply") == ["Read."]


@pytest.mark.parametrize(
    ("content", "keywords", "options", "cause"),
    [
        ("text\na", {"template": "Say {{text}}"}, [], "names no column"),
        ("text\na", {"template": "Say {text} {"}, [], "stray '{'"),
        ("id,body\n1,a", {}, [], "such as 'text'; its first line is 'id,body'"),
        ('{"body": 1}', {"name": "a.jsonl"}, [], "a.jsonl has ['body']"),
        ('{"Text": 1, "TEXT": 2}', {"name": "a.jsonl"}, [], "line 1: {text} matches the columns"),
        ("Text\nid,text\n1,a", {}, [], "line 1 or line 2 may be the header"),
        ("text\n", {}, [], "no rows"),
        ("text,ata_reply\na,b", {}, [], "reserved for the output"),
        ("text\nKöln".encode("cp1252"), {}, [], "not UTF-8"),
        ("text\na", {}, ["--out", "a.xlsx"], "--out must end in"),
        ("text\na", {}, ["--json"], "--out NAME.jsonl"),
        ("text\na", {}, ["--schema", "rows.csv"], "rows.csv is not valid JSON"),
        ("text\na", {}, ["--max-tokens", "0"], "max_tokens"),
        ('{"text": "a", "type": 1}', {"name": "a.json"}, ["--schema", "a.json"], "cannot be used"),
    ],
)
def test_invalid_input_ends_the_run_with_its_cause(run_batch, content, keywords, options, cause):
    assert cause in run_batch(content, *options, **keywords).exit_code
    assert not [path for path in Path().glob("*.answers.*") if path.suffix != ".replies"]
