import json
from functools import partial

import pytest

from tests.annotated import annotate

PROMPT = annotate("Answer each question.\n1. <t>Who wrote Faust?</t>\n2. <t>Where is Köln?</t>")


@pytest.fixture
def run_ask(run_cli, tiny_model_directory):
    options = ["--model", tiny_model_directory, "--max-tokens", "12", "--temperature", "0"]
    return partial(run_cli, "ask", *options, "--dtype", "float32", "--device", "cpu")


@pytest.fixture
def expected(tiny):
    return tiny.submit(PROMPT, max_tokens=12, temperature=0).result()


def test_argument_file_and_stdin_produce_same_json(run_ask, expected, tmp_path):
    encoded = (PROMPT + "\n").replace("\n", "\r\n").encode("utf-8-sig")
    (file := tmp_path / "prompt.txt").write_bytes(encoded)
    results = [run_ask("--json", *source) for source in ([PROMPT], ["--file", file])]
    results += [run_ask("--json", *source, stdin=encoded) for source in (["-"], ["-f", "-"], [])]
    expected_json = {"text": expected.text, "finish_reason": "length", "ata": expected.report}
    for result in results:
        assert (result.exit_code, json.loads(result.stdout)) == (0, expected_json)


def test_piped_text_reaches_model_before_question(run_ask, tiny):
    expected = tiny.submit("A report.\n\nSummarize it.", max_tokens=12, temperature=0).result()
    assert run_ask("Summarize it.", stdin=b"A report.\n").stdout == expected.text + "\n"


def test_piped_stdout_receives_only_answer_text(run_ask, expected):
    result = run_ask(PROMPT)
    assert result.stdout == expected.text + "\n"
    assert "[2] Where is Köln?" in result.stderr
    assert "truncated at the token limit" in result.stderr


def test_truncated_single_task_is_marked_in_every_output_format(run_ask):
    assert "at the token limit" in run_ask("Hello").stderr
    assert json.loads(run_ask("--json", "Hello").stdout)["finish_reason"] == "length"
    comparison = json.loads(run_ask("--json", "--compare", "Hello").stdout)
    assert comparison["finish_reason"] == comparison["plain"]["finish_reason"] == "length"


def test_compare_option_prints_both_answers(run_ask, tiny, expected):
    plain = tiny.submit(PROMPT, max_tokens=12, temperature=0, steering="off").result()
    comparison = json.loads(run_ask("--compare", "--json", PROMPT).stdout)
    assert (comparison["text"], comparison["plain"]["text"]) == (expected.text, plain.text)
    assert "Plain: " in run_ask("--compare", PROMPT).stdout


def test_steering_option_disables_steering(run_ask):
    assert json.loads(run_ask("--json", "--steering", "off", PROMPT).stdout)["ata"]["mode"] == "off"


@pytest.mark.parametrize(
    ("arguments", "cause"), [([" "], "empty"), (["Hi", "--max-tokens", "0"], "max_tokens")]
)
def test_invalid_request_exits_with_one_message(run_ask, arguments, cause):
    message, stdout, _ = run_ask(*arguments)
    assert message.startswith("Error: ") and cause in message
    assert stdout == ""
