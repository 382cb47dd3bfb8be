import pytest

from ata_integrations.errors import DataError
from ata_integrations.evaluation import load_cases
from ata_integrations.evaluation.selection import limit_unstructured_cases
from tests.evaluation.examples import make_case
from tests.prompts import PARALLEL


def test_files_and_suites_combine_and_missing_file_is_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "chain.csv").write_text("prompt,answer\nHi,1\nBye,2")
    cases = load_cases([path, "maths:3@2", "./chain.csv"], 1)
    assert [case.suite for case in cases] == ["chain.csv", "maths:3", "maths:3"]
    with pytest.raises(DataError, match=r"Cannot read .*missing\.csv"):
        load_cases([tmp_path / "missing.csv"])


def test_file_names_differ_from_each_other_and_from_built_in_suites(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for path in (tmp_path / "maths", tmp_path / "work" / "maths"):
        path.write_text('{"prompt": "Hi", "answer": 1}')
    cases = load_cases(["maths", "./maths", "../maths"], 1)
    assert [case.suite for case in cases] == ["maths", "./maths", (tmp_path / "maths").as_posix()]


def test_limit_on_unstructured_cases_keeps_structured_cases():
    cases = [make_case("Hello."), make_case("Good day."), make_case(PARALLEL.text)]
    assert limit_unstructured_cases(cases, 1) == [cases[0], cases[2]]
