"""Plain numbers, a row to a line, as `np.savetxt` and spreadsheets write them."""

import math
import re

from cubesim.errors import invalid
from cubesim.files.number_text import Numbers, line_at
from cubesim.files.printed import Digits
from cubesim.files.stored import Stored, named_dtype
from cubesim.formats.catalog import FLOAT64

# A byte order mark, quotes round a number, and comments, but not a spreadsheet's #DIV/0!, which is refused.
_IGNORED = (rb"\A\xef\xbb\xbf", rb'"(?=[^\s",;]+")', rb'"(?<=\S")(?=[\s,;]|\Z)', rb"#(?!N/A|[A-Z/0]+[!?])[^\r\n]*")
_SAMPLE_BYTES = 1 << 16  # enough to show which decimal mark a file has
_ROW = re.compile(rb"[^\s,;][^\r\n]*")
_EMPTY_FIELD = re.compile(rb"[,;] *[,;] *[^\s,;]|(?:^|[\r\n]) *[,;] *[^\s,;]")
_EXPONENT = re.compile(rb"[eE][-+]?\d+")
_DECIMAL_COMMA = re.compile(rb"\d,\d+(?:[eE][-+]?\d+)?[ \t;]+[-+]?\d|\d[ \t;]+[-+]?\d+,\d")
# What no column of numbers with decimal commas has.
_TWO_NUMBERS = re.compile(rb"\.|,[^\d]|\D,|\d[ \t;]+[^\s;]")


def read_table(text: bytearray, dtype: object) -> Stored:
    """One row or one column is a vector, as `np.loadtxt` has it."""
    for pattern in _IGNORED:
        for found in re.finditer(pattern, text):  # blanked in place, since the text may be large
            text[found.start() : found.end()] = b" " * len(found[0])
    if b"\0" in text:
        raise invalid("it is not text in ASCII or UTF-8; save it as that, or give form='raw' if it is binary")
    numbers = Numbers(text, 0, len(text))
    size = numbers.size()
    if not size:
        raise invalid("there is no tensor in it")
    x = numbers.parse(FLOAT64.dtype if dtype is None else named_dtype(dtype, "dtype"), size)
    columns = _count_columns(text)
    if columns == 2 and "float" in x.dtype.name and not _TWO_NUMBERS.search(text):
        raise invalid(
            "it may be one column with decimal commas, or two of whole numbers; "
            "write 1.5 for 1,5, or name an integer dtype"
        )
    if x.size < size:
        raise invalid("it has a '-' in place of an integer")
    return Stored(x if columns in (1, size) else x.reshape(-1, columns), digits=_digits(numbers))


def _count_columns(text: bytearray) -> int:
    if b"," in text or b";" in text:
        if found := _DECIMAL_COMMA.search(text, 0, _SAMPLE_BYTES):
            raise invalid(f"line {line_at(text, found.start())} seems to have decimal commas; write 1.5 for 1,5")
        if found := _EMPTY_FIELD.search(text):
            raise invalid(f"line {line_at(text, found.end())} has an empty field; write nan for a missing value")
    columns = 0
    for row in _ROW.finditer(text):
        count = Numbers(text, *row.span()).size()
        if columns not in (0, count):
            raise invalid(f"line {line_at(text, row.start())} has {count} numbers, but those above have {columns}")
        columns = count
    return columns


def _digits(numbers: Numbers) -> Digits | None:
    """The longest number shows the precision, since %g drops trailing zeros. Whole numbers are taken as exact."""
    decimals = significant = 0.0
    for chunk in numbers.chunks():
        mantissas, exponents = _EXPONENT.subn(b"", chunk.spaced())
        decimals = math.inf if exponents else max(decimals, _longest(rb"(?<=\.)\d+", mantissas))
        significant = max(significant, _longest(rb"[1-9]\d*", mantissas.replace(b".", b"")))
    return Digits(decimals, significant or math.inf) if decimals else None


def _longest(pattern: bytes, text: bytes) -> int:
    return max(map(len, re.findall(pattern, text)), default=0)
