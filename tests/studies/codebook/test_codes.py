import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit.studies.codebook import Code, format_codes, parse_codes, read_codes, write_codes

NUMBERS = st.integers(0, 30000)
NOTES = st.fixed_dictionaries(
    {}, optional={"description": st.text(), "regex": st.text(r'\D, code:1"'), "num_acts": NUMBERS}
)


def test_codes_are_written_and_read_in_the_published_format(tmp_path):
    write_codes(tmp_path / "codes.txt", [Code(4670, 0, 13)])
    assert (tmp_path / "codes.txt").read_text() == "Code: 4670, Layer: 0, Head: 13\n"
    (tmp_path / "typed.txt").write_text(
        "# comment\n\n head:13,LAYER : 0; code: 4670,\n", encoding="utf-8-sig", newline="\r\n"
    )
    assert read_codes(tmp_path / "typed.txt") == read_codes(tmp_path / "codes.txt")
    [code] = parse_codes(
        "layer: 2, code: 5, head: None, cb_at: MLP, pos: -1, code_pos: 0, description: Fire, smoke, prec: 0.9"
    )
    assert (code, code.notes) == (Code(5, 2, None, "mlp", -1, 0), {"description": "Fire, smoke", "prec": 0.9})


@given(st.lists(st.builds(Code, NUMBERS, NUMBERS, st.none() | NUMBERS, st.sampled_from([None, "mlp"]), notes=NOTES)))
def test_parse_codes_inverts_format_codes(codes):
    assert [(code, code.notes) for code in parse_codes(format_codes(codes))] == [(code, code.notes) for code in codes]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Code: 1", "needs both Code and Layer"), ("Code: x, Layer: 0", "Code cannot be 'x'"),
        ("1 0 13", "expected fields"),
        ("Kode: 1, Layer: 0", "'Kode' is repeated, or is not one of"), ("Code: 1, Layer: 0, Code: 2", "repeated"),
        ("Code: 1, Layer: 0, Haed: 2", "Layer cannot be '0, Haed: 2'"),
    ],
)  # fmt: skip
def test_parse_codes_reports_the_malformed_line(line, message):
    with pytest.raises(ValueError, match=f"Line 2 .*{message}"):
        parse_codes(f"Code: 1, Layer: 0\n{line}")
