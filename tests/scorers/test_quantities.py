import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit.scorers import parse_quantity


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("7.5 billion", 7.5e9), ("1,234", 1234), ("44 BC", -44), ("33.9° S", -33.9), ("1000 feet", 1000),
        ("$4.2B", 4.2e9), ("twelve", 12), ("1880.\n In", 1880), ("0", 0), ("zero", 0), ("\n 1902", 1902),
        ("44 B.C.", -44), ("44BCE", -44), ("44 B. C.", -44), ("AD 79", 79), ("79 CE", 79), ("the 1880s", 1880),
        ("March 14, 1879", 1879), ("14th of March 1879", 1879), ("14.03.1879", 1879), ("1879-03-14", 1879),
        ("1880-1950", 1880), ("−5.5", -5.5), ("minus 3", -3), (".5", 0.5), ("1.2e6", 1.2e6), ("3 x 10^8", 3e8),
        ("1 234 567", 1234567), ("1.234.567", 1234567), ("12,34,567", 1234567), ("5k", 5e3), ("5M", 5e6), ("5m", 5),
        ("£3 bn", 3e9), ("10-20 million", 1e7), ("**1,5**", None), ("**7** million", 7e6), ("about two million", 2e6),
        ("half a million", 5e5), ("a thousand", 1e3), ("nineteen eighty-four", 1984), ("One.", 1),
        ("three hundred and five", 305), ("two thousand and ten", 2010), ("33°52'12\"S", -33.87),
        ("74 degrees west", -74), ("-33.9° S", -33.9), ("-0°30'", -0.5), ("28 m below sea level", -28),
        ("1880 Sweden", 1880), ("", None), ("I don't know.\n1. Ask", None), ("no one knows", None),
        ("one of the oldest", None), ("the 20th century", None), ("the twenty-first century", None), ("B52", None),
        ("1,23", None), ("3/4", None), ("March 14", None), ("someone often", None), ("9" * 400, None),
    ],
)  # fmt: skip
def test_parse_quantity_without_a_unit_returns_the_first_number(text, value):
    assert parse_quantity(text) == (None if value is None else pytest.approx(value))


@pytest.mark.parametrize(
    ("text", "unit", "value"),
    [
        ("1000 feet", "metre", 304.8), ("1,000 ft. high", "m", 304.8), ("2 km above the sea", "metre", 2000),
        ("120", "metre", 120), ("120 in total", "metre", 120), ("5m", "metre", 5), ("12 Meters", "metre", 12),
        ("10 square miles", "square kilometre", 25.89988), ("10 sq. mi", "km^2", 25.89988), ("3 km2", "km^2", 3),
        ("3 km²", "square kilometre", 3), ("500 hectares", "km^2", 5), ("1.5 million acres", "km^2", 6070.31),
        ("10 miles", "square kilometre", None), ("60 mph", "km/h", 96.56064), ("18 months", "years", 1.5),
        ("100 years ago", "year", None), ("45%", "count", None), ("44 BC", "metre", None), ("44 BC", "annum", -44),
        ("51.5° N, 0.12° W", "longitude", -0.12), ("51.5° N, 0.12° W", "latitude", 51.5), ("40 km", "latitude", None),
        ("51.5° N", "longitude", None), ("As of 2020, 5 million people", "count", 5e6), ("in 2020", "year", 2020),
        ("$4.2B", "USD", 4.2e9), ("€4.2B", "USD", None), ("300 square miles", "1", None),
    ],
)  # fmt: skip
def test_parse_quantity_converts_to_the_unit(text, unit, value):
    assert parse_quantity(text, unit) == (None if value is None else pytest.approx(value, rel=1e-5))


@pytest.mark.parametrize(
    ("text", "unit", "value"),
    [
        (" 18", "year", None), (" 1880", "year", None), (" 44 B", "year", None), (" 44 BC", "year", -44),
        (" 1880.", "year", 1880), (" 1880,", "year", 1880), (" 1880 in", "year", 1880), (" 1880-", "year", None),
        ("1880.\n In", None, 1880), ("1,", None, None), ("1,234,", None, None), ("1,234,56", None, None),
        ("7.", None, None), ("7.5", None, None), ("7.5 bill", None, None), ("7.5 billion", None, 7.5e9),
        ("twenty", None, None), ("twenty-", None, None), ("33.9°", "latitude", None), ("33.9° S", "latitude", -33.9),
        ("33° 5", "latitude", None), ("33.9 degrees", "latitude", None), ("33.9 degrees sou", "latitude", None),
        ("33.9.", "latitude", 33.9), ("10 square", "km^2", None), ("1000 fe", "metre", None),
        ("1000 feet.", "metre", 304.8), ("1,200 people", "count", 1200),
    ],
)  # fmt: skip
def test_parse_quantity_rejects_a_truncated_number(text, unit, value):
    assert parse_quantity(text, unit, truncated=True) == (None if value is None else pytest.approx(value))


@pytest.mark.parametrize(
    ("text", "unit", "value"),
    [
        # A range gives its first number, with the scale, era or unit of the second.
        ("between 6 and 8 billion", "count", 6e9), ("six to eight thousand", "count", 6e3), ("$6-8M", "USD", 6e6),
        ("287–212 BC", "year", -287), ("1391 to 1353 BCE", "year", -1391), ("6-8 km", "metre", 6000),
        ("20-22° W", "longitude", -20), ("800-1 million", "count", None), ("60-80,000", "count", None),
        ("born 287, killed 212 BC", "year", None), ("BCE 287", "year", -287), ("1200 AH", "year", None),
        # Dates, names and ages before the quantity.
        ("As of October 2017, 91,000", "count", 91000), ("The 2016 population was 91,000", "count", 91000),
        ("As of 2017, 91", None, 91), ("2017 - 910 people", "count", None), ("Voyager 2 left in 1977.", "year", 1977),
        ("At the age of 31, in 1828", "year", 1828), ("Its 9 wards house 91,000", "count", None),
        ("It has 40 floors and is 150 m tall", "metre", 150),
        # Negation, attribution, hedges and corrections.
        ("Not 1827, but 1828.", "year", 1828), ("Some say 1827, but it was 1828.", "year", None),
        ("1827 or 1828", "year", None), ("1827. Sorry, 1828.", "year", None), ("It rose from 6 to 8", "count", None),
        ("<think>Maybe 1827.\n</think>\n1828", "year", 1828),
        # Notation.
        ("91{,}250", None, 91250), (r"$91\,250$", None, 91250), ("91'250", None, 91250), ("10^9", None, 1e9),
        (r"9.1 \times 10^{4}", None, 91000), ("9.1 × 10⁻²", None, 0.091), ("6¼ thousand", None, 6250),
        ("\u20116.5", None, -6.5), ("six point five million", None, 6.5e6), ("six and a half lakh", None, 6.5e5),
        ("eighteen oh nine", "year", 1809), ("6.1 bln", None, 6.1e9), ("3^4", None, None), (r"3\sqrt{2}", None, None),
        ("a third of a billion", None, None), ("6 million 200 thousand", "count", None), ("6+ million", None, None),
        ("91.250 residents", "count", None), ("6 million yen", "USD", None),
        # Temperatures and the case of units.
        ("30 degrees Celsius", "kelvin", 303.15), ("30 C", "kelvin", 303.15), ("50 degrees F", "celsius", 10),
        ("290K for water", "kelvin", 290), ("30 degrees", "kelvin", None), ("10 NM", "km", 18.52),
        ("10 nautical miles", "km", 18.52), ("10 nm", "km", None), ("10 KM", "metre", 1e4), ("10 MM", "metre", None),
        ("4 MW", "watt", 4e6), ("4 mW", "watt", 4e-3), ("4 miles per hour", "km", None), ("4 kg", "metre", None),
        ("6 ft 3 in", "metre", 1.905), ("500' tall", "metre", 152.4), ("4 hours 15 minutes", "hour", None),
        ("4 tons", "kg", None), ("4 metric tons", "kg", 4000),
        # Coordinates.
        ("W 58.4°", "longitude", -58.4), ("-34.6, -58.4", "longitude", -58.4), ("34°36′S 58°24′W", "longitude", -58.4),
        ("lon 18.4, lat -34.6", "latitude", -34.6), ("34.6° below the equator", "latitude", None),
    ],
)  # fmt: skip
def test_parse_quantity_is_right_or_none_on_an_awkward_answer(text, unit, value):
    assert parse_quantity(text, unit) == (None if value is None else pytest.approx(value, rel=1e-5))


@pytest.mark.parametrize(
    "text",
    ["7" * 1_000_100, "7" + " trillion" * 40, "7e9999", "7 mi^500/ft^499", "7 km^8^8^8", "7 km**8**8**8"],
    ids=lambda text: text[:16],
)
def test_parse_quantity_returns_none_for_an_overflow(text):
    assert parse_quantity(text, "metre") is None


@given(st.integers(-(10**12), 10**12))
def test_parse_quantity_round_trips_integers(number):
    assert parse_quantity(f"It is {number:,}.") == parse_quantity(f" {number}\nor 7") == number


@given(
    st.integers(1, 10**7),
    st.sampled_from([
        ("{:,} people live", "count"), ("{}.5 million, or", "count"), ("{} BC, in", "year"), ("{}, in", "year"),
        ("{}.25 degrees south of", "latitude"), ("{}°30' W, so", "longitude"), ("{:,} feet below sea level.", "metre"),
        ("{} square miles.", "km^2"), ("{0}–{0} BC.", "year"), ("{0} to {0} BCE, in", "year"),
        ("As of May 2018, {:,}.", "count"), ("between 6 and 8 million, or", "count"), ("{}.5 × 10^3.", None),
        ("12.5, -{}.25.", "longitude"), ("{} degrees Fahrenheit.", "kelvin"), ("{} m (9 ft) below sea level.", "metre"),
    ]),
)  # fmt: skip
def test_parse_quantity_of_a_prefix_is_none_or_the_full_value(number, case):
    template, unit = case
    text = template.format(number)
    full_value = parse_quantity(text, unit)
    assert full_value is not None
    assert {parse_quantity(text[:length], unit, truncated=True) for length in range(len(text))} <= {None, full_value}


@given(st.text("0123456789.,-−°'eE ^x$BSmk\n"), st.sampled_from([None, "year", "metre", "latitude"]), st.booleans())
def test_parse_quantity_returns_a_finite_number_or_none(text, unit, truncated):
    value = parse_quantity(text, unit, truncated=truncated)
    assert value is None or math.isfinite(value)


@pytest.mark.parametrize("text", [" 70° 40' N.", " approximately 30° 45' 22\" N."])
def test_parse_quantity_does_not_read_latitude_minutes_as_longitude(text):
    assert parse_quantity(text, "longitude") is None
