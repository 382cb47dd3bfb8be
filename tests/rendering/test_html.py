from tests.display.examples import ParsedHtml, build_nested_structure


def test_structure_renders_as_html_in_notebook():
    text = ParsedHtml(build_nested_structure()._repr_html_()).text
    assert "If it rains, 1 name a film, then 2 review it." in text
    assert "branchif it rains: chain1 name a film2 review it (needs 1)otherwise: 3 name" in text
    assert text.endswith("Global constraint: Be brief")
