import re

from hypothesis import given
from hypothesis import strategies as st

from ata_integrations.formats.schema.large_integers import build_integer_regex

INTEGERS = st.integers(-(10**22), 10**22) | st.integers(-120, 120)


@given(first=INTEGERS, second=INTEGERS, other=INTEGERS, offset=st.integers(-11, 11))
def test_regex_matches_exactly_the_range(first, second, other, offset):
    low, high = sorted((first, second))
    inclusive = build_integer_regex({"minimum": low, "maximum": high})
    assert inclusive == build_integer_regex(
        {"exclusiveMinimum": low - 1, "exclusiveMaximum": high + 1}
    )
    for value in (low + offset, high + offset, (low + high) // 2, other, offset):
        assert bool(re.fullmatch(inclusive, str(value))) == (low <= value <= high)
    assert not re.fullmatch(inclusive, f"0{abs(high)}")
