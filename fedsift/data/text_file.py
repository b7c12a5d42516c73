"""Read a text file, whatever its encoding."""

import codecs
import re
from pathlib import Path

from fedsift.core.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_SAMPLE = 2**20


def read_utf8(path: Path, inferred: list[str]) -> bytes:
    """Return the file's text as UTF-8. Any other encoding is named in ``inferred``."""
    raw = path.read_bytes()
    if raw.startswith(_ARCHIVES):
        raise InputError(f"{path} is compressed. Unpack it first.")
    refusal = f"{path}: neither text, a workbook nor Parquet, as it"
    if (encoding := _encoding(raw)) != "UTF-8":
        try:
            raw = raw.decode(encoding).encode()
        except UnicodeError:
            raise InputError(f"{refusal} is not in {encoding}. Save it as UTF-8.") from None
        inferred.append(f"the encoding {encoding}")
    if b"\0" in raw:
        raise InputError(f"{refusal} holds a zero byte. Save it as CSV in UTF-8.")
    return raw.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")


def _encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    even, odd = (raw[start:_SAMPLE:2].count(0) for start in (0, 1))
    if 8 * max(even, odd) > min(len(raw), _SAMPLE):
        return "UTF-16LE" if odd > even else "UTF-16BE"
    if _is_utf8(raw):
        return "UTF-8"
    # Western text has its accents one or two at a time, and guessing does badly on so few.
    sample = raw[: 16 * _SAMPLE]
    if 2 * sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample))) > len(
        re.findall(rb"[\x80-\xff]", sample)
    ):
        from charset_normalizer import from_bytes

        if best := from_bytes(sample).best():
            return best.encoding
    return "Windows-1252"


def _is_utf8(raw: bytes) -> bool:
    pieces = (raw[start : start + _SAMPLE] for start in range(0, len(raw), _SAMPLE))
    try:
        for _ in codecs.iterdecode(pieces, "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True
