"""The text in a user's file, however an editor, a spreadsheet or PowerShell's `>` saved it."""

import codecs


def decode_text(content: bytes, *, guess: bool = False) -> str:
    """Raises UnicodeDecodeError unless it is UTF-8 or UTF-16.

    `guess` never raises. It is for files in which only ASCII counts, so that a wrong guess does no harm.
    """
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = fallback = "utf-16"
    elif b"\0" in content[:2]:
        encoding = fallback = "utf-16-be" if content[0] == 0 else "utf-16-le"
    else:
        content, encoding, fallback = content.removeprefix(codecs.BOM_UTF8), "utf-8", "cp1252"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError:
        if guess:
            return content.decode(fallback, errors="replace")
        raise
