"""Read a text file, which may be compressed, as UTF-8."""

import codecs
import lzma
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO

import chardet
from xopen import xopen

from fedsift.core.errors import InputError, some
from fedsift.data.paths import MAX_BYTES

_USUAL = "Windows-1252"
_SURE = 0.07  # a guess from a few accents is less confident, and is mostly wrong
_DAMAGED = (EOFError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, OSError)


def read_utf8(path: Path, named: str | None, inferred: list[str]) -> bytes:
    """``named`` is ``data.encoding``, which holds for a file that is not in Unicode."""
    raw = _unpacked(path)
    guess = chardet.detect(raw, max_bytes=max(len(raw), 1), compat_names=False)
    encoding = guess["encoding"] or _USUAL
    if guessed := not encoding.startswith(("utf", "ascii")):
        encoding = named or (encoding if guess["confidence"] > _SURE else _USUAL)
    try:
        text = raw.decode(encoding).encode()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}: neither text in {encoding}, a workbook nor Parquet, by its line {line:,}. "
            "Set data.encoding, or save it as UTF-8."
        ) from None
    if b"\0" in text:
        raise InputError(f"{path}: neither text, a workbook nor Parquet, as it holds a zero byte.")
    if guessed and not named and (found := re.search(rb"[\x80-\xff]+[A-Za-z\x80-\xff]*", text)):
        before = re.findall(rb"[A-Za-z]*\Z", text[max(found.start() - 20, 0) : found.start()])[0]
        inferred.append(
            f"the encoding {encoding}, a guess that gives {(before + found[0]).decode()[:30]!r} "
            "(if that is wrong, set data.encoding or save it as UTF-8)"
        )
    return text.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")


def _unpacked(path: Path) -> bytes:
    """A file is measured first, so that one which is too large is never held."""
    try:
        with _open(path) as file:
            size = 0
            while size <= MAX_BYTES and (block := file.read(2**24)):
                size += len(block)
        if size > MAX_BYTES:
            raise InputError(f"{path} unpacks to over {MAX_BYTES // 2**30} GiB, the limit.")
        with _open(path) as file:
            return file.read()
    except _DAMAGED as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}.") from None


def _open(path: Path) -> IO[bytes]:
    if not zipfile.is_zipfile(path):
        return xopen(path, "rb", threads=0)
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
        if len(names) != 1:
            raise InputError(f"{path} holds {some(names, 3) or 'nothing'}. Unpack it first.")
        return archive.open(names[0])
