from ata_integrations import Structure
from tests.display.examples import build_nested_structure, capture_structure_output


def test_structure_is_readable_without_color():
    assert capture_structure_output(build_nested_structure()).splitlines() == [
        "If it rains, [1] name a film, then [2] review it. Otherwise [3] name a park. Be brief.",
        "",
        "branch",
        "├── if it rains: chain",
        "│   ├── [1] name a film",
        "│   └── [2] review it  needs [1]",
        "└── otherwise: [3] name a park",
        "Global constraint: Be brief",
    ]
    assert "a single task" in capture_structure_output(Structure(text="Hello"))
