from ata_integrations.structure import Structure, identify
from tests.annotated import annotate


def test_command_prints_tree_or_json(run_cli):
    text = annotate("<t1>Who wrote Emma?</t> <t needs=1>When was she born?</t>")
    tree_output = run_cli("identify", "--rules", text).stdout
    assert "chain" in tree_output.lower()
    assert "When was she born?" in tree_output
    json_output = run_cli("identify", "--json", text).stdout
    assert Structure.model_validate_json(json_output) == identify(text)


def test_json_output_escapes_control_characters(run_cli):
    text = "Where is Köln\x1b[2J\x9b2J\x7f?"
    output = run_cli("identify", "--json", text).stdout
    assert output.rstrip("\n").isprintable()
    assert Structure.model_validate_json(output).text == text
