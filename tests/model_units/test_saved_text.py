import codecs

import pytest

from model_units.saved_text import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_unicode_is_read_with_or_without_a_mark(encoding):
    assert decode_text("débit,1\r\n".encode(encoding)) == "débit,1\r\n"


@pytest.mark.parametrize(
    ("content", "guessed"),
    [
        ("débit".encode("cp1252"), "débit"),
        (codecs.BOM_UTF8 + "débit".encode("cp1252"), "débit"),
        ("débit".encode("utf-16")[:-1], "débi\N{REPLACEMENT CHARACTER}"),
    ],
)
def test_anything_else_is_refused_unless_a_guess_will_do(content, guessed):
    with pytest.raises(UnicodeDecodeError):
        decode_text(content)
    assert decode_text(content, guess=True) == guessed
