"""`ata eval` on the tiny model."""

import json
import sys

import pytest

from ata_integrations.cli import main
from ata_integrations.evaluation import load_cases


@pytest.fixture
def run_eval(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        model = ["--model", tiny.model, "--dtype", "float32", "--device", "cpu"]
        monkeypatch.setattr(sys, "argv", ["ata", "eval", *model, *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured = capsys.readouterr()
        run_command.stderr = captured.err
        return exit_info.value.code or captured.out

    return run_command


def test_user_file_is_scored_and_show_repeats_the_summary(run_eval, tmp_path):
    (tmp_path / "[red].csv").write_text("prompt,answer\nWhat is 2 + 2?,4\nWhat is 3 + 3?,6\n")
    rows = json.loads(run_eval("--suite", "[red].csv", "--budget", "0.01", "--json"))
    assert [(row["method"], row["prompts"], row["tokens"]) for row in rows] == [
        ("direct", 2, 5),
        ("auto", 2, 5),
    ]
    assert json.loads(run_eval("--show", "ata-eval.jsonl", "--json")) == rows
    table = run_eval("--show", "ata-eval.jsonl", "--plot", "gain.svg")
    assert "[red].csv" in table and "raise --budget" in table
    assert (tmp_path / "gain.svg").read_text().count("<svg") == 1


def test_dry_run_prints_prompts_and_writes_nothing(run_eval, tmp_path):
    lines = run_eval("--dry-run", "--suite", "maths:3, branch", "--prompts", "1").splitlines()
    expected = [case.prompt for case in load_cases(["maths:3", "branch"], 1)]
    assert [json.loads(line)["prompt"] for line in lines] == expected
    assert not list(tmp_path.iterdir())


def test_prompt_file_is_rejected_as_results_file(run_eval, tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text(text := '{"prompt": "Hi", "answer": 1}')
    assert run_eval("--suite", "prompts.jsonl", "--out", "prompts.jsonl").startswith(
        "Error: prompts.jsonl"
    )
    assert path.read_text() == text


def test_files_with_the_same_name_are_separate_suites(run_eval, tmp_path):
    for version in ("v1", "v2"):
        (tmp_path / version).mkdir()
        (tmp_path / version / "test.csv").write_text(f"prompt,answer\nWhich version?,{version}\n")
        run_eval("--suite", f"{version}/test.csv", "--method", "direct", "--budget", "0.01")
    rows = json.loads(run_eval("--show", "ata-eval.jsonl", "--json"))
    assert [(row["suite"], row["prompts"]) for row in rows] == [
        ("v1/test.csv", 1),
        ("v2/test.csv", 1),
        ("all", 2),
    ]


@pytest.mark.parametrize("option", ["--by=size", "--markdown", "--json", "--dry-run"])
def test_control_characters_in_names_are_escaped(run_eval, tmp_path, option):
    name = "\x1b]0;title\x07\x9b2J"
    (tmp_path / f"{name}.csv").write_text(f"prompt,answer\nHi {name},4\n", encoding="utf-8")
    files = ["--suite", f"{name}.csv", "--out", f"{name}.jsonl"]
    output = run_eval(*files, "--method", f"direct:tag={name}", "--budget", "0.01", option)
    assert "\\u001b]0;title" in output
    assert not {"\x1b", "\x07", "\x9b"} & set(output + run_eval.stderr)


def test_baseline_without_results_is_rejected(run_eval):
    output = run_eval("--suite", "maths@1", "--budget", "0.01", "--baseline", "cot")
    assert "--baseline 'cot' has no results" in output


def test_reasoning_option_reaches_the_model_and_separates_results(run_eval):
    options = ["--suite", "maths@1", "--method", "direct", "--budget", "0.01"]
    for reasoning in ([], ["--no-reasoning"], ["--no-reasoning"]):
        run_eval(*options, *reasoning)
    rows = json.loads(run_eval("--show", "ata-eval.jsonl", "--json"))
    assert [row["model"].rpartition("(")[2] for row in rows] == [
        "float32)",
        "float32, no reasoning)",
    ]
    assert "reasoning=True is not supported" in run_eval(*options, "--reasoning")
