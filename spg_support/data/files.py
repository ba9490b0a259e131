"""Reading a data file: JSONL, a JSON array, CSV or TSV, gzipped or not.

The content tells the format, not the name. What a row must hold is the business of parsers.py.
"""

import csv
import gzip
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from spg_support.console import excerpt
from spg_support.errors import InputError
from spg_support.task import Problem, Problems

# Far above real data: GSM8K's training file has 4 MB, and its longest field 1,228 characters.
MAX_FILE_MB = 256  # once unpacked
MAX_LINE = 10_000_000  # characters, in JSONL or a table
MAX_FIELD = 1_000_000  # characters
MAX_DEPTH = 32  # lists and objects within each other, in one field

Row = dict[str, Any]
Notes = list[str]  # lines to show the user

# Makes a problem of a row. It raises on a bad row, and gives {} for a row to skip.
Parser = Callable[[Row], Problem]


def reads(*names: str) -> Callable[[Parser], Parser]:
    """Mark a parser with the names of its fields, by which a table's header is found."""

    def mark(parse: Parser) -> Parser:
        vars(parse)["field_names"] = names
        return parse

    return mark


def read_problems(path: str | Path, parse: Parser = dict, notes: Notes | None = None) -> Problems:
    """Parse each row of a file. A fault is reported with its file and row."""
    fields = getattr(parse, "field_names", ())
    problems = []
    unused: set[str] = set()
    number = 1  # of the row being read
    row = None
    try:
        for row in rows(path, fields):
            problem = {} if row is None else parse_row(row, parse, fields, unused)
            if problem:
                problems.append(problem)
            number += 1
    except BadFile as error:
        raise InputError(f"{path}: {error}") from error
    except Exception as error:
        if isinstance(error, OSError) and not os.path.isfile(path):  # its message names the path
            raise InputError(error) from error
        cause = explain(error, row)
        if number == 1 and looks_like_a_whole_table(row, fields):
            cause += f"; {LIST_OF_ROWS}"
        raise InputError(f"{path}, row {number}: {cause}") from error

    if not problems:
        raise InputError(f"{path}: the file is empty, or has no rows below its header")

    # No check foresees every layout, so let the user see how the file was understood.
    if notes is not None:
        notes.append(excerpt(f"{path}: the first problem was read as"))
        first = problems[0] if isinstance(problems[0], dict) else {"problem": problems[0]}
        notes += [excerpt(f"  {name}: {value}") for name, value in first.items()]
        if unused:
            notes.append(excerpt(f"  Fields that were not used: {sorted(unused)}"))
    return problems


# ---- Faults ----

LIST_OF_ROWS = 'the file must be a list of rows, or one row a line (pandas: orient="records")'
TOO_DEEP = f"lists or objects are nested over {MAX_DEPTH} deep"


class BadFile(ValueError):
    """A fault of the whole file, which has no row to name."""


def explain(error: Exception, row: Any) -> str:
    """The cause, in words of ours where Python's would not help."""
    if isinstance(error, KeyError):
        return f"no field {error} among {list(row)!s:.200}"
    if isinstance(error, csv.Error):
        return f"the table's quotes do not pair up ({error}); JSON must start with {{ or ["
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, MemoryError):
        return "there is not enough memory to read it"
    return str(error)


def looks_like_a_whole_table(row: Any, fields: Collection[str]) -> bool:
    """Such as {"data": [...]}, or pandas' default, which is an object for each column."""
    if not isinstance(row, dict):
        return False
    simple = [plain_name(name) for name in row if not isinstance(row[name], list | dict)]
    return len(simple) < len(row) and set(simple).isdisjoint(fields)


# ---- One row ----

SURROGATE = re.compile(r"[\ud800-\udfff]")  # half of a character, which no tokenizer takes


class PlainRow(Row):
    """A row as a parser gets it, which remembers the fields that were asked for."""

    def __init__(self, written: Row) -> None:
        # Names lose their case, spaces and order, so that equal rows look equal in any file.
        self.spellings = {plain_name(name): name for name in sorted(written)}
        super().__init__({plain: written[name] for plain, name in self.spellings.items()})
        self.has_semicolons = isinstance(written, SemicolonRow)
        self.asked: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.asked.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return super().get(name, default)


def parse_row(row: Any, parse: Parser, fields: Collection[str], unused: set[str]) -> Problem:
    """The row's problem. `unused` gains each field that the parser neither asks for nor keeps."""
    if not isinstance(row, dict):
        raise ValueError("expected an object with named fields")
    for name, value in row.items():
        check_size(name, value)

    plain_row = PlainRow(row)
    if len(plain_row) < len(row):
        check_distinct(row, fields)
    problem = parse(plain_row)
    if problem and isinstance(problem, dict):
        problem = dict(problem)  # The parser may have given back the row itself.
        used = plain_row.asked.union(problem)
        unused.update(name for name in row if plain_name(name) not in used)

    # Only what the problem keeps will reach the tokenizer.
    half = SURROGATE.search(json.dumps(problem, ensure_ascii=False, skipkeys=True, default=str))
    if half:
        raise ValueError(f"the text has half of a character, {half[0]!a}; remove it")
    return problem


def plain_name(name: str) -> str:
    return name.strip().lower()


def check_distinct(names: Iterable[str], fields: Collection[str]) -> None:
    """A name may repeat only if it is blank, or if the parser is known not to read it."""
    for name, count in Counter(map(plain_name, names)).items():
        may_be_read = name in fields or not fields
        if count > 1 and name and may_be_read:
            raise ValueError(f"{count} columns have the name {name!r:.60}; rename or remove one")


def check_size(name: str, value: Any) -> None:
    if depth_of(value) > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if len(str(value)) > MAX_FIELD:
        raise ValueError(f"the field {name!r:.60} is over the limit of {MAX_FIELD:,} characters")


def depth_of(value: Any) -> int:
    if not value or not isinstance(value, list | dict):
        return 0
    members = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, members))


# ---- From a file to its rows ----

JSON_ARRAY = re.compile(r"\s*\[\s*[{\[\]]")  # [{ or [[ or [], but not a title such as [Draft]
JSON_OBJECT = re.compile(r"\s*\{")
LINE = re.compile(".+\n?|\n")  # str.splitlines would also break at a form feed inside a cell

# In Windows-1252, these and a sign after them can pass for UTF-8: 3×½, „groß“, CAFÉ’S.
UTF8_BY_CHANCE = re.compile("[×ßÉé]".encode("cp1252"))
GZIP_START = b"\x1f\x8b"
OTHER_FORMATS = {  # by their first bytes
    b"PAR1\x15": "a Parquet file",
    b"ARROW1\x00": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"PK\x03\x04": "an Excel workbook (xlsx) or another zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (xls)",
    b"BZh9": "a bzip2 archive",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
}


def rows(path: str | Path, fields: Collection[str] = ()) -> Iterator[Any]:
    """Each row of a file. A blank row, a title or a header is None, so it still gets a number."""
    text = read_text(path)
    if JSON_ARRAY.match(text):
        yield from json_array_rows(text)
    elif JSON_OBJECT.match(text):
        yield from json_line_rows(text)
    else:
        yield from table_rows(text, fields)


def read_text(path: str | Path) -> str:
    """A file's text, unpacked and decoded, with Unix line endings."""
    try:
        data = read_unpacked(path)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise BadFile(f"the gzip file is damaged or cut short ({error})") from error

    for start, kind in OTHER_FORMATS.items():
        if data.startswith(start):
            raise BadFile(f"this is {kind}; save its rows as CSV or JSONL")

    text = decode(data).replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n")  # files that were joined end to end each bring a BOM


def decode(data: bytearray) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8 or UTF-16, with or without a BOM
    except UnicodeDecodeError as error:
        # Excel on Windows saves Windows-1252. Reading that would garble any character of UTF-8.
        valid_part = UTF8_BY_CHANCE.sub(b" ", data).decode("utf-8", "ignore")
        if valid_part.isascii():
            with suppress(UnicodeDecodeError):
                return data.decode("cp1252")

        line = len(error.object[: error.start + 1].splitlines())
        raise BadFile(f"line {line} has a stray byte; retype it, and save it as UTF-8") from error


def read_unpacked(path: str | Path) -> bytearray:
    """Read in pieces and stop at the limit, since a small gzip file can unpack to gigabytes."""
    data = bytearray()
    with open(path, "rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek().startswith(GZIP_START) else file
        for piece in iter(lambda: stream.read(1_000_000), b""):
            data += piece
            if len(data) > MAX_FILE_MB * 1_000_000:
                raise BadFile(f"its content is over the limit of {MAX_FILE_MB} MB; use fewer rows")
    return data


def lines_of(text: str) -> Iterator[str]:
    for line in LINE.finditer(text):
        if line.end() - line.start() > MAX_LINE:
            raise ValueError(f"a line is over the limit of {MAX_LINE:,} characters")
        yield line[0]


# ---- JSON ----


def json_array_rows(text: str) -> list[Any]:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BadFile(f"line {error.lineno} is {invalid_json(error)}") from error
    except RecursionError as error:
        raise BadFile(TOO_DEEP) from error


def json_line_rows(text: str) -> Iterator[Any]:
    for line in lines_of(text):
        try:
            yield json.loads(line.rstrip()) if line.strip() else None
        except json.JSONDecodeError as error:
            raise ValueError(invalid_json(error)) from error


def invalid_json(error: json.JSONDecodeError) -> str:
    advice = "write each backslash twice" if "escape" in error.msg else LIST_OF_ROWS
    return f"not valid JSON ({error.msg}: column {error.colno}); {advice}"


# ---- CSV and TSV ----

DELIMITERS = ",;\t"
HEADER_WITHIN = 10_000  # characters from the start
TWO_NAMES = re.compile(
    r"""
    (?: ^ | [,;\t] )
    [ "]* [a-z]\w* [ "]*      # a one-word name, perhaps in quotes
    (?P<delimiter> [,;\t] )
    [ "]* [a-z]\w* [ "]*      # another
    ( (?P=delimiter) | $ )
    """,
    re.VERBOSE | re.IGNORECASE,
)


class SemicolonRow(Row):
    """A row of a table with semicolons. Spreadsheets write those where 2,5 is two and a half."""


@dataclass
class Header:
    lines_above: int
    delimiter: str


def find_header(text: str, fields: Collection[str]) -> Header:
    """A title may come first, so the header is the first row that names the task's fields."""
    lines = text[:HEADER_WITHIN].split("\n")

    # One name might be a title, such as "Problem", so it takes two.
    for number, line in enumerate(lines):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            named = {plain_name(cell) for cell in cells}.intersection(fields)
            if fields and len(named) >= min(2, len(fields)):
                return Header(number, delimiter)

    # A parser need not say what its fields are. Then any two names side by side will do.
    for number, line in enumerate(lines):
        names = TWO_NAMES.search(line)
        if names:
            return Header(number, names["delimiter"])
    return Header(0, ",")


def table_rows(text: str, fields: Collection[str]) -> Iterator[Row | None]:
    header = find_header(text, fields)
    kind = SemicolonRow if header.delimiter == ";" else dict

    # The title and the header count as rows, as they do in a spreadsheet.
    for _ in range(header.lines_above):
        yield None

    csv.field_size_limit(MAX_LINE)  # so that a long cell meets our own limit, and its message
    lines = islice(lines_of(text), header.lines_above, None)
    table = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    names = next(table, [])
    check_distinct(names, fields)
    yield None

    for cells in table:
        if not are_blank(cells[len(names) :]):
            advice = f"quote any cell that has a {header.delimiter!r}"
            raise ValueError(f"more cells than the header has names; {advice}")

        # Files that were joined end to end repeat their header, perhaps in another order.
        is_header = len(names) > 1 and set(map(plain_name, cells)) == set(map(plain_name, names))
        if is_header:
            names = cells
        yield None if is_header or are_blank(cells) else kind(zip(names, cells))


def are_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()
