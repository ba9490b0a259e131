"""Where problems come from: a user's file or a download, and their division into three sets.

A bad file is refused in one line that names its row and the cause. A file's content tells its
format, not its name. What a row must hold is the business of rows.py.
"""

import csv
import gzip
import hashlib
import json
import os
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, pairwise, product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import urlopen

from spg_support.ranks import RANK
from spg_support.rows import LIST_OF_ROWS, TOO_DEEP, Parser, Problem, Row, plain_name

Problems = list[Problem]

# ---- Reading a file ----

# Far above real data: GSM8K's training file has 4 MB.
MAX_FILE_MB = 256  # once unpacked
MAX_LINE = 10_000_000  # characters

JSON_START = re.compile(r"\s*(\{|\[\s*[{\[\]])")  # { or [{ or [[ or [], but not a [Title]
OTHER_FORMATS = {  # by their first bytes
    (b"PAR1\x15", b"ARROW1\x00", b"\xff\xff\xff\xff"): "a Parquet or Arrow file",
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "an Excel workbook or a zip archive",
    (b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "a bzip2, xz or Zstandard archive",
}


def read_problems(
    path: str | Path, parse: Parser = dict, notes: list[str] | None = None, flag: str = ""
) -> Problems:
    """Parse each row of a JSONL, JSON, CSV or TSV file, gzipped or not.

    `notes` gains lines to show the user. A refusal names the `flag` that gave the file.
    """
    source = f"{flag} {path}".lstrip()
    try:
        text = read_text(path)
        header = None if JSON_START.match(text) else find_header(text, parse)
        rows = table_rows(text, header) if header else json_rows(text)
    except (ValueError, OSError, EOFError, zlib.error, csv.Error) as error:
        raise ValueError(f"{source}: {error}") from error

    problems = []
    faults = []
    unused: set[str] = set()
    number = 1  # of the row that is being read
    try:
        for row in rows:
            try:
                problem = None if row is None else row.parsed_by(parse)
                if row is not None and problem:
                    problems.append(problem)
                    unused |= row.unused()
            except ValueError as error:
                if flag != "--train-data":  # A test that lost a row would be another test.
                    raise
                faults.append(f"row {number}: {error}")
            number += 1
    except csv.Error as error:
        fault = f"the table's quotes do not pair up ({error}); JSON must start with {{ or ["
        raise ValueError(f"{source}, row {number}: {fault}") from error
    except Exception as error:  # A parser of the user's own may raise anything.
        raise ValueError(f"{source}, row {number}: {str(error) or repr(error)}") from error

    if len(faults) * 1000 > len(problems) + len(faults):  # Large sets do have the odd bad row.
        raise ValueError(f"{source}, {faults[0]} ({len(faults):,} row(s) cannot be used)")
    if not problems:
        raise ValueError(f"{source}: the file is empty, or has no rows below its header")
    if header and header.delimiter == ",":
        spill = first_spill(text, header, unused)
        if spill:
            fault = "a number such as 1,250 may have spilt into the next column"
            advice = "put it in quotes or, if it is two cells, put a space after the comma"
            raise ValueError(f"{source}, row {spill}: {fault}; {advice}")

    # No check foresees every layout, so let the user see how the file was understood.
    if notes is not None:
        if faults:
            notes.append(f"{path}: skipped {len(faults)} bad row(s). The first is {faults[0]}")
        notes.append(f"{path}: the first problem was read as {problems[0]!r:.600}")
        if unused:
            notes.append(f"  Fields that were not used: {sorted(unused)!r:.300}")
    return problems


def read_text(path: str | Path) -> str:
    """A file's text, unpacked and decoded, with Unix line endings."""
    # Stop at the limit, since a small gzip file can unpack to gigabytes.
    limit = MAX_FILE_MB * 1_000_000
    with open(path, "rb") as file:
        is_packed = file.peek().startswith(b"\x1f\x8b")
        stream = gzip.GzipFile(fileobj=file) if is_packed else file
        data = stream.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"its content is over the limit of {MAX_FILE_MB} MB; use fewer rows")

    for starts, kind in OTHER_FORMATS.items():
        if data.startswith(starts):
            raise ValueError(f"this is {kind}; save its rows as CSV or JSONL")

    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8 or UTF-16, with or without a BOM
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        line = len(re.split("\r\n|\r|\n", before))
        raise ValueError(f"line {line} is not Unicode text; save it as UTF-8") from error

    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n")  # Files that were joined end to end each bring a BOM.


def lines_of(text: str) -> Iterator[str]:
    """Unlike str.splitlines, this makes no second copy, and does not break at a form feed."""
    for line in re.finditer(".+\n?|\n", text):
        if len(line[0]) > MAX_LINE:
            raise ValueError(f"a line is over the limit of {MAX_LINE:,} characters")
        yield line[0]


def json_rows(text: str) -> Iterator[Row | None]:
    """The rows of an array, or one from each line. A blank line is None, so that it is counted."""
    if re.match(r"\s*\[", text):
        return map(json_row, json_value(text))
    return (json_row(json_value(line)) if line.strip() else None for line in lines_of(text))


def json_value(text: str) -> Any:
    text = text.rstrip()
    try:
        return json.loads(text)
    except RecursionError as error:
        raise ValueError(TOO_DEEP) from error
    except json.JSONDecodeError as error:
        is_one_line = "\n" not in text
        if is_one_line and error.pos == len(text):
            raise ValueError(f"one object runs on past its line; {LIST_OF_ROWS}") from error
        advice = "write each backslash twice" if "escape" in error.msg else LIST_OF_ROWS
        place = f"column {error.colno}" if is_one_line else f"line {error.lineno}"
        raise ValueError(f"not valid JSON ({error.msg}: {place}); {advice}") from error


def json_row(value: Any) -> Row | None:
    if value is None:
        return None
    if not isinstance(value, dict):
        raise ValueError(f"expected an object with named fields; {LIST_OF_ROWS}")
    return Row(value.items())


# ---- Tables ----

WORD = re.compile(r'[ "]*[a-z]\w*[ "]*', re.IGNORECASE)


@dataclass
class Header:
    lines_above: int
    delimiter: str


def find_header(text: str, parse: Parser) -> Header:
    """A title may come first. The header is the first line that names two of the parser's fields.

    A parser may read fewer, as `dict` does. Then it is the line that looks most like a header.
    """
    lines = text[:10_000].split("\n")
    ranked = []
    for (lines_above, line), delimiter in product(enumerate(lines), ",;\t"):
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        header = Header(lines_above, delimiter)

        # Hand the parser this line, only to see which of its cells it looks up.
        row = Row([(name, name) for name in names])
        with suppress(Exception):
            parse(row)
        fields_named = len(row.used.intersection(row))
        if fields_named >= 2:
            return header

        has_two_words = any(WORD.fullmatch(a) and WORD.fullmatch(b) for a, b in pairwise(names))
        ranked.append(((fields_named, has_two_words), header))
    return max(ranked, key=lambda pair: pair[0])[1]


def table_cells(lines: Iterator[str], header: Header) -> Iterator[tuple[list[str], list[str]]]:
    """Each row's names and cells. A title, a header and a blank row count, but have no cells."""
    csv.field_size_limit(MAX_LINE)  # so that a long cell meets our own limit, and its message
    lines = islice(lines, header.lines_above, None)
    table = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)

    yield from [([], [])] * header.lines_above
    names = next(table, [])
    yield names, []

    for cells in table:
        if "".join(cells[len(names) :]).strip():
            advice = f"quote any cell that has a {header.delimiter!r}"
            raise ValueError(f"more cells than the header has names; {advice}")

        # Files that were joined end to end repeat their header, perhaps in another order.
        is_header = len(names) > 1 and set(map(plain_name, cells)) == set(map(plain_name, names))
        if is_header:
            names = cells
        is_problem = not is_header and "".join(cells).strip()
        yield names, cells if is_problem else []


def table_rows(text: str, header: Header) -> Iterator[Row | None]:
    for names, cells in table_cells(lines_of(text), header):
        yield Row(zip(names, cells), header.delimiter) if cells else None


# ---- An unquoted 1,250, which a table reads as a 1 and then a 250 ----

THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d?\d?,(?=\d{3}(?!\d))")  # the `1,` of 1,250
MARK = "\ue000"  # a character that is set aside for private use
SUSPECT = re.compile(MARK + r"[\d.]+ ?[^\d\s]* *")  # the 250, with a unit perhaps
NAME_FOR_TEXT = re.compile(r"|notes?|comments?|remarks?|source")


def first_spill(text: str, header: Header, unused: set[str]) -> int | None:
    """The first row in which a number may have spilt into the next cell."""
    # Where such a comma parts two cells, with no quote or space between, the mark opens a cell.
    marked = (THOUSANDS.sub(r"\g<0>" + MARK, line) for line in lines_of(text))

    widths = {}  # by row
    marked_rows = []
    neighbours: dict[str, dict[int, str]] = defaultdict(dict)  # by column, and then by row
    for number, (names, cells) in enumerate(table_cells(marked, header), start=1):
        widths[number] = len(cells)
        if any(cell.startswith(MARK) for cell in cells):
            marked_rows.append(number)
        for name, next_name, next_cell in zip(names, names[1:], cells[1:]):
            if name not in unused and next_name in unused:
                neighbours[next_name][number] = next_cell

    # A spill makes its row longer than another...
    narrowest = min(width for width in widths.values() if width)
    for number in marked_rows:
        if widths[number] > narrowest:
            return number

    # ...or it fills a cell that was left out, in a column that the parser does not read.
    for name, column in neighbours.items():
        suspects = [row for row, cell in column.items() if SUSPECT.fullmatch(cell)]
        others = [cell for cell in column.values() if not SUSPECT.fullmatch(cell)]

        # A column may be meant for numbers. 101, 102 and 103 may be ids, but one 250 shows nothing.
        are_ids = len(suspects) > 1 and not others and not NAME_FOR_TEXT.fullmatch(plain_name(name))
        if suspects and not are_ids and not re.search(r"\d", "".join(others)):
            return suspects[0]
    return None


# ---- Downloads ----


@dataclass(frozen=True)
class Published:
    """A published file of problems, and how its rows are read."""

    url: str
    sha256: str
    parse: Parser

    def fetch(self, flag: str) -> Problems:
        return read_problems(download(self.url, self.sha256, flag), self.parse)


def download(url: str, sha256: str, flag: str) -> Path:
    """The file's path in the user's cache. If it cannot be had, the error points to `flag`."""
    path = cache_folder() / f"{sha256[:12]}-{Path(url).name}"
    if checksum_of(path) == sha256:
        return path

    if RANK == 0:
        print(f"Downloading {url}", flush=True)
    try:
        with urlopen(url, timeout=30) as reply:  # With no limit, a node that is cut off would hang.
            data = reply.read()
        if hashlib.sha256(data).hexdigest() != sha256:
            raise OSError("wrong checksum: the file is cut short or altered")

        # All ranks download at once. Each renames a draft of its own, so none sees half a file.
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, "part")
            draft.write_bytes(data)
            draft.replace(path)
    except Exception as error:
        advice = f"pass a local copy with {flag} FILE"
        raise ValueError(f"could not download {url} ({error}); {advice}") from error
    return path


def cache_folder() -> Path:
    """Our folder in the place where this system keeps caches."""
    usual = {"darwin": "~/Library/Caches", "win32": os.getenv("LOCALAPPDATA")}
    caches = os.getenv("XDG_CACHE_HOME") or usual.get(sys.platform) or "~/.cache"
    return Path(caches, "spg").expanduser()


def checksum_of(path: str | Path) -> str:
    """A file's SHA-256. A pipe has none, since it can be read only once."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return ""
    with open(path, "rb") as file:
        return hashlib.sha256(file.read(MAX_FILE_MB * 1_000_000)).hexdigest()


# ---- Training, validation and test sets that do not overlap ----

MAX_VALIDATION = 256
QUOTATION_MARK = re.compile('["`´‘’‚‛“”„‟«»‹›]')

Key = Callable[[Problem], Any]


def in_order(value: Any) -> Any:
    """The same, with each set as a sorted tuple. Every process prints a set in its own order."""
    if isinstance(value, set | frozenset):
        return tuple(sorted(map(in_order, value), key=repr))
    if type(value) in (tuple, list):
        return type(value)(map(in_order, value))
    if isinstance(value, dict):
        return {in_order(name): in_order(item) for name, item in value.items()}
    return value


def spelt_out(problem: Problem) -> str:
    return repr(in_order(problem))


def question_key(problem: Problem) -> str:
    """A question is the same whatever its spacing, its letter case and its quotation marks."""
    letters = "".join(str(problem.get("question", "")).split())
    return QUOTATION_MARK.sub("'", letters).casefold()


def whole_problem(problem: Problem) -> str:
    if isinstance(problem, dict):
        problem = problem | {"question": question_key(problem)}
    return spelt_out(problem)


@dataclass
class Splits:
    train: Problems
    validation: Problems
    test: Problems
    preamble: str = ""  # goes before every prompt
    notes: list[str] = field(default_factory=list)  # lines to show the user
    key: Key = spelt_out  # Two problems overlap when they have the same key.
    is_papers_test: bool = False  # whether `test` is the paper's whole test set
    identity: Key = field(default=whole_problem, kw_only=True)  # the same for equal problems
    left_out: int = field(default=0, kw_only=True)  # distinct test problems that are not in `test`
    is_limited: bool = field(default=False, kw_only=True)  # whether validation has been cut short

    def distinct_test(self) -> Problems:
        """The test set with each problem once. Repeats would make its interval too narrow."""
        groups = group_by(self.identity, self.test)
        return [group[0] for group in groups.values()]


# Takes the user's training file or "", their test file or "", and whether the run trains.
Loader = Callable[[str, str, bool], Splits]
Source = Callable[[], Problems] | Published  # makes or downloads a built-in set


def loader(
    train: Source,
    test: Source,
    parse: Parser,
    key: Key = spelt_out,
    share: Callable[[Any], int] = lambda key: 1,
    paper: Published | None = None,
    identity: Key = whole_problem,
) -> Loader:
    """Make a task's `load` from its built-in sets, which the user's files replace.

    `parse` reads a row of such a file, and `paper` is what `--eval-data paper` means. `share(key)`
    is the most problems that validation may take with one key, and 0 keeps that key for training.
    """

    def load(train_file: str, eval_file: str, is_training: bool) -> Splits:
        splits = Splits([], [], [], key=key, identity=identity)

        # The user's files come first, so that a bad one fails before any download.
        pool = []
        if train_file and is_training:
            parse_train = parse
            if isinstance(train, Published) and checksum_of(train_file) == train.sha256:
                parse_train = train.parse  # A copy of the published file is cut as that is.
            pool = read_problems(train_file, parse_train, splits.notes, "--train-data")

        if eval_file == "paper":
            if paper is None:
                raise ValueError("--eval-data paper: this task has no test set from the paper")
            splits.test = paper.fetch("--eval-data")
            splits.is_papers_test = True
        elif eval_file:
            splits.test = read_problems(eval_file, parse, splits.notes, "--eval-data")
            splits.is_papers_test = paper is not None and checksum_of(eval_file) == paper.sha256
        else:
            splits.test = built_in(test, "--eval-data")
            splits.is_papers_test = test is paper
        if not is_training:
            return splits

        # Whatever overlaps the test set leaves training.
        pool = pool or built_in(train, "--train-data")
        groups = group_by(key, pool)
        left_out = sum(len(groups.pop(key(problem), [])) for problem in splits.test)
        if not groups:
            source = train_file or "the data"
            raise ValueError(f"nothing is left to train on: all of {source} overlaps the test set")
        if left_out and train_file:
            rows = f"{left_out:,} of {len(pool):,} rows"
            splits.notes.append(f"{train_file}: left out {rows}, which overlap the test set.")

        # Validation takes its part, and training has the rest.
        splits.validation = take_validation(groups, min(len(splits.test), MAX_VALIDATION), share)
        splits.train = [problem for group in groups.values() for problem in group]
        return splits

    return load


def built_in(source: Source, flag: str) -> Problems:
    return source.fetch(flag) if isinstance(source, Published) else source()


def group_by(key: Key, problems: Problems) -> dict[Any, Problems]:
    groups: dict[Any, Problems] = {}
    for problem in problems:
        groups.setdefault(key(problem), []).append(problem)
    return groups


def take_validation(
    groups: dict[Any, Problems], size: int, share: Callable[[Any], int]
) -> Problems:
    """Take up to `size` problems. Each key that gives any is removed from `groups` altogether."""
    validation: Problems = []
    spare = sum(map(len, groups.values())) // 2  # Training keeps at least half.

    for key in Random(0).sample(list(groups), len(groups)):
        wanted = min(share(key), size - len(validation))
        if not wanted:
            continue
        spare -= len(groups[key])
        if spare < 0:
            break
        validation += groups.pop(key)[:wanted]
    return validation
