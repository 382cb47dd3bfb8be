import pytest

from ata_integrations.formats.schema.patterns import compile_pattern, has_match

OCTET = r"(25[0-5]|2[0-4]\d|[01]?\d{1,2})"


@pytest.mark.parametrize(
    "pattern, text",
    [
        (r"^[\w-.]+@\p{L}+$", "a-b.c@é"),
        (r"^\u{41}\x{42}\\x{2}$", r"AB\xx"),
        (r"^(?<year>\d{4})$", "2024"),
        (r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", "0" * 8 + "-0000" * 3 + "-" + "0" * 12),
        (rf"^({OCTET}\.){{3}}{OCTET}$", "10.0.0.255"),
        (r"(?x) ^ \d{3} - \d{4} $  # A phone number", "555-0100"),
        ("^.{1,100000}$", "a"),
    ],
)
def test_common_pattern_syntax_is_supported(pattern, text):
    assert has_match(pattern, text)
    assert not has_match(pattern, "")


@pytest.mark.parametrize(
    "pattern",
    [
        "(a{1000}){1000}",
        "(a{1000}[])]){1000}",
        "(a{1000})(?#){1000}",
        "(a{1000})(?i){1000}",
        "(?x)(a{1 000}) {1#\n000}",
        "(" * 20 + "a" + ")+" * 20,
        "a?" * 2049,
    ],
    ids=range(7),
)
def test_oversized_pattern_is_rejected_before_compiling(pattern):
    with pytest.raises(ValueError, match=r"than \d+ characters"):
        compile_pattern(pattern)
