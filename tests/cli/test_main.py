import logging


def test_error_message_escapes_control_characters_in_file_name(run_cli, tmp_path):
    message = run_cli("identify", "--file", tmp_path / "a\x1b]0;title\x07.txt").exit_code
    assert "a\\u001b]0;title\\u0007.txt" in message


def test_logged_warning_escapes_control_characters(run_cli, monkeypatch, capsys):
    monkeypatch.setattr(logging.lastResort, "formatter", None)
    run_cli("--help")
    logging.Logger("without_handlers").warning("Skipped %s", "a\x1b[2J.jsonl")
    assert capsys.readouterr().err == "Skipped a\\u001b[2J.jsonl\n"
