"""Reading a data file: JSONL, a JSON array, CSV or TSV, gzipped or not.

The content tells the format, not the name. What a row must hold is the business of parsers.py.
"""

import csv
import gzip
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from spg_support.errors import InputError
from spg_support.task import Problem, Problems

Row = dict[str, Any]

# Makes a problem of a row. It raises on a bad row, and gives {} for a row to skip.
Parser = Callable[[Row], Problem]


def read_problems(path: str | Path, parse: Parser = dict) -> Problems:
    """Parse each row of a file. A fault is reported with its file and row."""
    parsed: Problems = []  # one for every row, skipped or not, so that its length counts them
    try:
        for row in rows(path):
            problem = {} if row is None else parse(with_plain_names(row))
            parsed.append(problem)
    except Exception as error:
        if not os.path.isfile(path):  # the system's own message names the path
            raise InputError(error) from error
        cause = str(error)
        if isinstance(error, KeyError):
            cause = f"no field {error} among {list(row)!s:.200}"
        raise InputError(f"{path}, row {len(parsed) + 1}: {cause}") from error

    problems = [problem for problem in parsed if problem]
    if not problems:
        raise InputError(f"{path}: the file is empty, or has no rows below its header")
    return problems


def with_plain_names(row: Any) -> Row:
    """Names lose their case, spaces and order, so that equal rows look equal in any file."""
    if not isinstance(row, dict):
        raise ValueError("expected an object with named fields")
    return {name.strip().lower(): row[name] for name in sorted(row)}


JSON_ARRAY = re.compile(r"\s*\[\s*[{\[\]]")  # [{ or [[ or [], but not a title such as [Draft]
JSON_OBJECT = re.compile(r"\s*\{")


def rows(path: str | Path) -> Iterator[Any]:
    """Each row of a file. A blank row, a title or a header is None, so it still gets a number."""
    text = read_text(path)
    if JSON_ARRAY.match(text):
        yield from json.loads(text)
    elif JSON_OBJECT.match(text):
        for line in text.split("\n"):
            yield json.loads(line) if line.strip() else None
    else:
        yield from table_rows(text)


GZIP_START = b"\x1f\x8b"


def read_text(path: str | Path) -> str:
    """A file's text, unpacked and decoded, with Unix line endings."""
    data = Path(path).read_bytes()
    if data.startswith(GZIP_START):
        data = gzip.decompress(data)

    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8 or UTF-16, with or without a BOM
    except UnicodeDecodeError:
        text = data.decode("cp1252")  # as Excel saves it on Windows
    return re.sub("\r\n?", "\n", text)


# ---- CSV and TSV ----

# A title may come first, so the header is the first row with two one-word names side by side.
HEADER = re.compile(
    r"""
    (?: ^ | [,;\t] )
    [ "]* [a-z]\w* [ "]*      # a name, perhaps in quotes
    (?P<delimiter> [,;\t] )
    [ "]* [a-z]\w* [ "]*      # another
    ( (?P=delimiter) | $ )
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
LINE = re.compile(".*\n?")  # str.splitlines would also break at a form feed inside a cell


def table_rows(text: str) -> Iterator[Row | None]:
    # Find the header, which also shows the delimiter.
    header = HEADER.search(text[:10_000])
    title_lines = text.count("\n", 0, header.start()) if header else 0
    delimiter = header["delimiter"] if header else ","

    lines = LINE.findall(text)[title_lines:]
    table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    names = next(table)

    # The title and the header count as rows, as they do in a spreadsheet.
    for _ in range(title_lines + 1):
        yield None

    for cells in table:
        if not are_blank(cells[len(names) :]):
            advice = f"quote any cell that has a {delimiter!r}"
            raise ValueError(f"more cells than the header has names; {advice}")
        yield None if are_blank(cells) else dict(zip(names, cells))


def are_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()
