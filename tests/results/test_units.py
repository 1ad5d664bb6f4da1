import pytest

from pytest_alma.results import units


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (99.94, "99.9"), (99.97, "100"), (0.99996, "1.00"), (-0.01234, "-0.0123"), (12345.6, "12,346")],
)
def test_a_number_has_three_digits_also_where_it_rounds_up(value, text):
    assert units.number(value) == text
