"""The four tasks of the SPG paper: their data, prompts and rewards. docs/tasks.md is the reference.

RL learns whatever the reward pays for. So training and testing share one verdict, a right answer always outranks a
wrong one, and model text is data: it is parsed within fixed limits, and never run. Start at TASKS, at the end.
"""

import csv
import gzip
import hashlib
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from operator import add, itemgetter, mul, sub, truediv
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import urlopen

from tqdm import tqdm

from spg_support.errors import InputError
from spg_support.task import Loader, Problem, Problems, Splits, Task

Source = Callable[[], Problems]  # makes or downloads a built-in set
Parser = Callable[[dict[str, Any]], Problem]  # reads a row of a file; it raises on a bad row, or gives {} to skip one


# ---- Finding and comparing answers ----
MAX_LENGTH, MAX_BRACKETS, MAX_BITS = 500, 60, 1024  # an answer beyond these is wrong, and a power is not computed
END = re.compile(r"<\|(?:endoftext|eot_id)\|>")  # a diffusion model also fills the positions after its last token
BALANCED = r"(?:[^{}]|\{" * 8 + r"[^{}]*" + r"\})*" * 8  # text whose braces pair up, to a depth of 8
COMMA = r",(?!(?:[^()\[\]]|\([^()]*\))*[)\]])"  # a comma that is not inside brackets
SYMBOLS = dict(zip("−–×·÷²³π√∞±∪", [*"--**/", "^2", "^3", r"\pi ", r"\sqrt", r"\infty ", r"\pm ", r"\cup "]))
SYMBOLS |= {r"\times": "*", r"\cdot": "*", r"\div": "/", r"\dfrac": r"\frac", r"\tfrac": r"\frac", r"\in": "="}
REWRITES: list[tuple[str, Any]] = [  # each removes one kind of difference in spelling; they apply in order
    (r"\\[a-z]+|[^ -~]", lambda m: SYMBOLS.get(m[0], m[0])),  # other names for one symbol
    (r",\\!\s*|\{,\}", ","),  # LaTeX's commas
    (r"(\\\\)|\\(?:left|right|displaystyle|q?quad|[,;:! ()\[\]])|[~\s]", r"\1 "),  # sizes, spaces, delimiters
    (r"(?<=[\d}]) *\\(?:text|mbox|mathrm)\{ *[a-df-hj-zA-Z]\}|(?<=\d) [mgL]$", " units"),  # a letter, but no variable
    (r"\\(?:text\w*|mbox|math[bir]\w|operatorname|boxed) *\{(" + BALANCED + r")\}?", r" \1"),  # fonts
    (r"(?:\^ *\{ *\\circ *\}|\^ *\\circ|°)(?: *[CF]\b)?|\\?[$%€£¥`]", ""),  # degrees, currency, per cent
    (r"</?[a-z]+>|</[a-z]*|(?<!\S)\*\*([^*]+)\*\*", r"\1"),  # stray tags, bold
    (r"^[A-Za-z ,]*[Aa]nswer(?: is)?:? *|^ +|(?<= ) +|(?<![ .>])[ .>]+$", ""),  # a lead-in, spaces, a full stop
    (r"(?<=\d)[, ](?=\d{3}(?!\d))(?![^(\[]*[)\]])", ""),  # thousands separators; but (12,102) is an interval
    (r"(?<=\d) (thousand|million|billion)", lambda m: {"t": "*10^3", "m": "*10^6", "b": "*10^9"}[m[1][0]]),
    (r"(?<![\\a-z])(sqrt|pi|sin|cos|tan|cot|sec|csc|log|ln)(?![a-z])", r"\\\1"),  # names typed without a backslash
    (r"\\frac *(?:(\d)|\{(" + BALANCED + r")\}) *(?:(\d)|\{([^{}]*)\})", r"\\frac{\1\2}{\3\4}"),  # \frac34
    (r"(?<![\d.^])(\d+) *(\\frac\{\d+\}\{\d+\}| \d+/\d+)", r"(\1+\2)"),  # a mixed number is a sum
    (r"\\begin\{[pb]matrix\}(.*?)(?:\\\\ *)?\\end\{.matrix\}", lambda m: "(" + re.sub(r"&|\\\\", ",", m[1]) + ")"),
    (r"^(?:\w ?= ?)?\\\{(.*)\\\}$", r"\1"),  # as a matrix is a tuple, so a set is a list
    (r"(?<![^,])([^,]*)\\pm([^,]*)", r"\1+\2, \1-\2"),  # and so is a plus-or-minus
]
# A word of prose or a unit, as opposed to a product of variables such as `xy` or `2abc`.
WORD = r"(?:(?<![^ ,.:])[A-Za-z][a-z']{2,}|(?<![\\a-z])(?:is|be|of|to|in|[Ss]o|[ckm]m|kg|m[lL]|ft|oz|lb|hr|sq))\b"
LEVELS = {"+": 1, "-": 1, "*": 2, "/": 2, "^": 3}  # how tightly each operator binds


def find_answer(text: str) -> str:
    r"""The last \boxed{} of the last <answer> block, or that block's own text. With no block, any last box; or ""."""
    text = END.split(text)[0]
    block = text.rpartition("<answer>")[2].partition("</answer>")[0].strip() if "<answer>" in text else ""
    *before, box = re.split(r"boxed\s*\{", block or text)  # real answers often lose the backslash
    if before and (closed := re.match(BALANCED + r"(?=\})", box[: MAX_LENGTH + 1])):
        return " ".join(closed[0].split()) or re.sub(r"\\?boxed\s*\{\s*\}", "", block)
    return box.strip().partition("\n")[0] if before else block  # an unclosed box runs to the end of its line


def plain(answer: str) -> str:
    """Strip markup, units and prose. Of several lines or a sentence, keep the value that it ends on."""
    answer = next((line for line in reversed(answer.split("\n")) if re.search("[0-9]", line)), answer)
    if len(answer) > MAX_LENGTH or sum(map(answer.count, "([{")) > MAX_BRACKETS:
        return ""
    if re.fullmatch(r"[0-9(][-+*/()0-9]*", answer):  # the usual case: nothing to strip
        return answer
    for pattern, replacement in REWRITES:
        answer = re.sub(pattern, replacement, answer)
    pieces = re.split(WORD + r"(?:[/-][a-z]+)*(?:\^\{?[23]\}?)?[,.:]?", re.sub(",? (or|and) ", " , ", answer))
    values = [piece.strip(" ,:") for piece in pieces if re.search(r"[0-9\\]", piece)]
    if not values or re.search(r"\b(not|(more|less) than|at (least|most)) [-.\d\\(\[]| or (more|less)", answer):
        return answer  # it is a word, or only puts a bound on the value
    is_working = (re.match(WORD, answer) or "=" in answer) and not re.search(r"\b(or|between)\b", answer)
    return values[-1] if is_working else ", ".join(values)  # so a hedge is a list, which equals no single value


def value_of(text: str) -> Any:
    """The value of a plain or LaTeX expression, or None. It is an exact Fraction unless it has roots or letters."""
    tokens = ["", *reversed(re.findall(r"[0-9]*\.?[0-9]+|\\?[a-z]{3,}|\\pi|\S", text))]  # a stack; "" is the end

    def read(level: int) -> Any:  # an operand, then each operation that binds more tightly than `level`
        if (token := tokens.pop()) in ("(", "[", "{"):
            value = read(0)
            if token + tokens.pop() not in ("()", "[]", "{}"):
                raise ValueError("unbalanced brackets")
        elif token in ("+", "-"):
            value = int(token + "1") * read(2)
        elif token == r"\frac":
            value = read(3) / read(3)
        elif token == r"\sqrt":
            degree, value = read(3) if tokens[-1] == "[" else 2, read(3)
            value = math.pow(value, 1 / degree)
        else:  # a letter stands for a fixed, arbitrary number, so `2k+2` and `2+2k` agree without any algebra
            value = Random(token).uniform(1, 2) if re.match(r"[A-Za-z]$|\\pi$|\\infty", token) else Fraction(token)
        while LEVELS.get(sign := "*" if re.match(r"[A-Za-z({\[\\]", tokens[-1]) else tokens[-1], 0) > level:
            if tokens[-1] == sign:  # else it is the unwritten product of `2x`
                tokens.pop()
            right = read(min(LEVELS[sign], 2))  # powers group from the right
            if sign == "^" and max(map(abs, value.as_integer_ratio())).bit_length() * abs(right) > MAX_BITS:
                raise OverflowError("9^9^9 has 370 million digits")
            value = (add, sub, mul, truediv, pow)["+-*/^".index(sign)](value, right)
        return value

    try:
        return value if math.isfinite(value := read(0)) and tokens == [""] else None
    except Exception:  # malformed, divided by zero, too large or not real
        return None


def equivalent(given: str, reference: str) -> bool:
    """Whether two plain answers say the same, from the outside in: lists, equations, tuples, values, words."""
    for separator in (COMMA, r"\\cup"):  # in any order
        if max(len(ours := re.split(separator, given)), len(theirs := re.split(separator, reference))) > 1:
            return len(ours) == len(theirs) and all(any(equivalent(a, b) for a in ours) for b in theirs)
    (*left, given), (*name, reference) = (re.split(r" ?(?<![<>!])= ?", s.strip()) for s in (given, reference))
    may_omit = name and not left and re.fullmatch(r"\\?[A-Za-z]+(\(.\))?", name[0])  # `x = 5`, but not `x + y = 5`
    if name and not may_omit and not (left and equivalent(left[0], name[0])):
        return False
    a, b = (re.fullmatch(r"([^(\[]*)([(\[])(.*,.*)([)\]])", text) for text in (given, reference))
    if a and b:  # tuples and intervals: the same brackets, and the same entries in order, times any factor in front
        ours, theirs = ([m[1] + (x if "," in x else f"({x.strip()})") for x in re.split(COMMA, m[3])] for m in (a, b))
        return a.group(2, 4) == b.group(2, 4) and len(ours) == len(theirs) and all(map(equivalent, ours, theirs))
    if ("_" in given) != ("_" in reference):  # a number's base may go unsaid
        given, reference = (re.sub(r"(?<=\d)_\{?\d+\}?$", "", text) for text in (given, reference))
    if (value := value_of(given)) is not None and (wanted := value_of(reference)) is not None:
        # Many questions say "simplify". An answer with more terms than the reference has left the work undone.
        terms, wanted_terms = (len(re.findall(r"[\w)}] *[-+]", text)) for text in (given, reference))
        tolerance = 1e-13 * abs(wanted) if isinstance(value - wanted, float) else 0
        return terms <= wanted_terms and abs(value - wanted) <= tolerance
    given, reference = (re.sub(r"\s|[({] *(\w) *[)}]", r"\1", text).lower() for text in (given, reference))
    return given == reference != ""


# ---- Reading data ----
def download(url: str, sha256: str, flag: str) -> Path:
    """Fetch a file once, into the user's cache. Only a whole file with the right checksum gets its name there."""
    usual = {"darwin": "~/Library/Caches", "win32": os.getenv("LOCALAPPDATA")}.get(sys.platform) or "~/.cache"
    path = Path(os.getenv("XDG_CACHE_HOME") or usual, "spg", f"{sha256[:12]}-{Path(url).name}").expanduser()
    if os.path.exists(path) and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
        return path
    try:
        with urlopen(url, timeout=30) as reply, tqdm.wrapattr(reply, "read", reply.length, desc=path.name) as stream:
            data = b"".join(iter(partial(stream.read, 65536), b""))
        if hashlib.sha256(data).hexdigest() != sha256:
            raise OSError("wrong checksum: the file is cut short or altered")
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as scratch:  # one for each process, as ranks download at once
            Path(scratch, "part").write_bytes(data)
            return Path(scratch, "part").replace(path)
    except Exception as error:
        raise InputError(f"could not download {url} ({error}); pass a local copy with {flag} FILE") from error


def rows(path: str | Path) -> Iterator[Any]:
    """Each row of a JSONL, JSON, CSV or TSV file, gzipped or not; None for a blank row, a header or a title."""
    data = Path(path).read_bytes()
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8 or UTF-16, with or without a BOM
    except UnicodeDecodeError:
        text = data.decode("cp1252")
    text = re.sub("\r\n?", "\n", text)
    if re.match(r"\s*\[\s*[{\[\]]", text):
        yield from json.loads(text)
    elif re.match(r"\s*\{", text):
        yield from (json.loads(line) if line.strip() else None for line in text.split("\n"))
    else:  # the header is the first row with two one-word names side by side
        header = re.search(r'(?im)(?:^|[,;\t])[ "]*[a-z]\w*[ "]*([,;\t])[ "]*[a-z]\w*[ "]*(\1|$)', text[:10_000])
        start, delimiter = (text.count("\n", 0, header.start()), header[1]) if header else (0, ",")
        table = csv.reader(re.findall(".*\n?", text)[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        names = next(table)
        yield from [None] * (start + 1)
        for cells in table:
            if "".join(cells[len(names) :]).strip():
                raise ValueError(f"more cells than the header has names; quote any cell that has a {delimiter!r}")
            yield dict(zip(names, cells)) if "".join(cells).strip() else None


def read_problems(path: str | Path, parse: Parser = dict) -> Problems:
    """Parse each row of a file, with its field names in lower case. A fault is reported with its file and row."""
    parsed: Problems = []
    try:
        for row in rows(path):
            if not isinstance(row, dict | None):
                raise ValueError("expected an object with named fields")
            parsed.append({} if row is None else parse({name.strip().lower(): row[name] for name in sorted(row)}))
    except Exception as error:
        cause = f"no field {error} among {list(row)!s:.200}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}, row {len(parsed) + 1}: {cause}" if os.path.isfile(path) else error) from error
    if not any(parsed):
        raise InputError(f"{path}: the file is empty, or has no rows below its header")
    return [problem for problem in parsed if problem]


def get(row: dict[str, Any], *names: str) -> str:
    """The text of the field that goes by one of these names."""
    value = row[next((name for name in names if name in row), names[0])]
    if value is None or not str(value).strip():
        raise ValueError(f"the field {names[0]!r} is empty")
    return str(value).strip()


def loader(train: Source, test: Source, parse: Parser, key: Callable = repr, share: Callable = lambda key: 1) -> Loader:
    """Make a task's `load` from its built-in sets, which the user's files replace. No `key` is in two splits."""

    def load(train_file: str, eval_file: str, is_training: bool) -> Splits:
        pool = read_problems(train_file, parse) if train_file and is_training else []  # fail before any download
        splits = Splits([], [], read_problems(eval_file, parse) if eval_file else test())
        groups: dict[Any, Problems] = {}
        for problem in (pool or train()) if is_training else []:
            groups.setdefault(key(problem), []).append(problem)
        if (leaks := sum(len(groups.pop(key(problem), [])) for problem in splits.test)) and train_file:
            splits.notes.append(f"{train_file}: left out {leaks:,} of {len(pool):,} rows, which overlap the test set.")
        if is_training and not groups:
            raise InputError(f"nothing is left to train on: all of {train_file or 'the data'} overlaps the test set")
        spare = sum(map(len, groups.values())) // 2  # validation takes keys out of training, never over half of it
        for name in Random(0).sample(list(groups), len(groups)):
            wanted = min(share(name), min(len(splits.test), 256) - len(splits.validation))  # `share` caps it per key
            if wanted and (spare := spare - len(groups[name])) >= 0:
                splits.validation += groups.pop(name)[:wanted]
        return replace(splits, train=[problem for group in groups.values() for problem in group])

    return load


# ---- GSM8K and MATH ----
FORMAT = "\n\nReply in this form:\n<reasoning>\nyour steps\n</reasoning>\n<answer>\n{}\n</answer>"
TAGGED = "<answer>%s</answer>"  # how the tiny model answers
GSM8K = "https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
MATH = "https://media.githubusercontent.com/media/openai/prm800k/7ecc794703b2877f63226f2477a49b34f9b25163/prm800k/math_splits"
GSM8K_TRAIN = f"{GSM8K}/train.jsonl", "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465"
GSM8K_TEST = f"{GSM8K}/test.jsonl", "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14"
MATH_TRAIN = f"{MATH}/train.jsonl", "90d96daeac3fe343ebb1e22ce93dd99690f75983e957f88de42f87cffe1e8076"
MATH_TEST = f"{MATH}/test.jsonl", "35dc41080a3680858b27fa7e0533d2d547825316fc5dafe5d316f4ccc5a06132"


def answer_is_correct(problem: Problem, text: str) -> bool:
    return equivalent(plain(find_answer(text)), plain(" ".join(str(problem["answer"]).split())))


def gsm8k_reward(problem: Problem, text: str) -> float:
    """2 if correct, 0.5 for an integer, and 0.125 for each tag that appears once."""
    is_integer = re.fullmatch(r"-?[0-9]+(\.0+)?", plain(find_answer(text))) is not None
    tags = sum(END.split(text)[0].count(tag) == 1 for tag in ("<reasoning>", "</reasoning>", "<answer>", "</answer>"))
    return 2 * answer_is_correct(problem, text) + 0.5 * is_integer + 0.125 * tags


def math_reward(problem: Problem, text: str) -> float:
    """2 if correct, 0.5 for the answer tags and 0.25 for a box, on top of 0.25."""
    has_tags, has_box = "</answer>" in END.split(text)[0].partition("<answer>")[2], r"\boxed" in END.split(text)[0]
    return 2 * answer_is_correct(problem, text) + 0.25 + 0.5 * has_tags + 0.25 * has_box


def question_task(name: str, train: tuple, test: tuple, reward: Callable, form: str, **defaults: Any) -> Task:
    """GSM8K and MATH differ only in their data, their format bonus and the `form` of an answer."""

    def parse(row: dict[str, Any]) -> Problem:
        if "unique_id" in row and row["answer"] in ("", None):
            return {}  # MATH's published training file has a few rows without an answer
        question, answer = get(row, "question", "problem"), get(row, "answer").rpartition("####")[2].strip()
        if name == "gsm8k" and not re.fullmatch(r"[-+]?[0-9]*[./]?[0-9]+", answer := plain(answer)):
            raise ValueError(f"the answer {row['answer']!r:.60} is not a number such as 1250 or -2.5")
        return {"question": question, "answer": answer}

    def fetch(source: tuple[str, str], flag: str, part: str) -> Problems:  # MATH's train file has test/ rows too
        rows = read_problems(download(*source, flag))
        return [problem for row in rows if row.get("unique_id", part).startswith(part) and (problem := parse(row))]

    sets = partial(fetch, train, "--train-data", "train/"), partial(fetch, test, "--eval-data", "test/")
    load = loader(*sets, parse, key=lambda problem: "".join(problem["question"].split()))
    ask, note = FORMAT.format(form % "the final answer"), f"The tiny model only checks the pipeline on {name}."
    task = Task(name, load, lambda p: p["question"] + ask, reward, answer_is_correct, defaults)
    task = replace(task, tiny_load=lambda *files: replace(splits := load(*files), notes=[*splits.notes, note]))
    return replace(task, tiny_prompt=lambda p: p["question"], demonstrate=lambda p, rng: TAGGED % form % p["answer"])


# ---- Countdown ----
def countdown_reward(problem: Problem, text: str) -> float:
    """1 if correct, 0.1 for an expression of the right numbers with another value. Any `= n` is ignored."""
    expression = re.sub(r"^\d* *=|=.*", "", plain(find_answer(text))).replace("x", "*")
    symbols = re.findall(r"[0-9]+|[^-+*/()\[\]{} ]", expression.replace(r"\frac{", "{"))
    if sorted(symbols) != sorted(map(str, problem["numbers"])) or (value := value_of(expression)) is None:
        return 0.0
    return 1.0 if value == problem["target"] else 0.1


def countdown_loader(largest: int, targets: range) -> Loader:
    def results(a: int, b: int) -> list[int]:  # with three numbers, no solution needs a fraction or a negative step
        return [a + b, abs(a - b), a * b, *(x // y for x, y in ((a, b), (b, a)) if y and x % y == 0)]

    def draw(count: int) -> Problems:
        """A uniform target, then three numbers, redrawn until they make it. Misses are kept for other targets."""
        rng, problems, makes = Random(count), [], dict[int, list]()
        for target in rng.choices(targets, k=count):
            while not makes.get(target):
                n = rng.choices(range(1, largest + 1), k=3)
                for value in {v for i in range(3) for w in results(n[i - 2], n[i - 1]) for v in results(w, n[i])}:
                    makes.setdefault(value, []).append(n)
            problems.append({"numbers": makes[target].pop(), "target": target})
        return rng.sample(problems, count)

    def parse(row: dict[str, Any]) -> Problem:
        numbers, target = get(row, "numbers", "nums", "input").strip("[]() "), get(row, "target", "output")
        parts = [*re.split(r"[,;\s]+", numbers.replace("'", "")), target]
        if len(parts) < 3 or not re.fullmatch(r"([0-9]+(\.0+)? )+-?[0-9]+(\.0+)?", " ".join(parts)):
            raise ValueError(f"expected two or more whole numbers and a whole target, not {numbers!r} and {target!r}")
        return {"numbers": [int(float(part)) for part in parts[:-1]], "target": int(float(target))}

    def key(problem: Problem) -> tuple:
        return *sorted(problem["numbers"]), problem["target"]

    return loader(lambda: draw(20_000), lambda: list({key(p): p for p in draw(5000)}.values())[:256], parse, key)


def countdown_guess(problem: Problem, rng: Random) -> str:
    """A flawed teacher: 60% of the time, or when its short search finds no solution, it just multiplies the numbers."""
    n, search, patience = sorted(map(str, problem["numbers"]))[::-1], Random(0), 0 if rng.random() < 0.6 else 150
    tries = ("".join(search.choice("+-*/") + x for x in search.sample(n, len(n)))[1:] for _ in range(patience))
    return TAGGED % next((text for text in tries if value_of(text) == problem["target"]), "*".join(n))


# ---- Sudoku: a 4x4 grid is 16 digits, row by row, with 0 for a blank ----
def seen_from(cell: int, grid: str) -> set[str]:
    """The digits in a cell's row, column and 2x2 box."""
    row, box = cell // 4 * 4, cell // 8 * 8 + cell % 4 // 2 * 2
    return set(grid[row : row + 4] + grid[cell % 4 :: 4] + grid[box : box + 2] + grid[box + 4 : box + 6]) - {"0"}


@cache
def solutions(puzzle: str) -> list[str]:
    """Every way to fill the blanks. The empty puzzle has 288: all the valid grids."""
    grids = [puzzle]
    for cell in (cell for cell in range(16) if puzzle[cell] == "0"):
        grids = [grid.replace("0", digit, 1) for grid in grids for digit in {*"1234"} - seen_from(cell, grid)]
    return sorted(grids)


def sudoku_problems(grids: list[str], count: int, blanks: range) -> Problems:
    """Distinct puzzles with exactly one solution, from each of the grids in turn."""
    rng, found = Random(count), dict[str, Problem]()
    while len(found) < count:
        grid, hidden = grids[len(found) % len(grids)], rng.sample(range(16), rng.choice(blanks))
        if len(solutions(puzzle := "".join("0" if i in hidden else grid[i] for i in range(16)))) == 1:
            found[puzzle] = {"puzzle": puzzle, "solution": grid}
    return list(found.values())


def sudoku_reward(problem: Problem, text: str, penalty: float = 0.25) -> float:
    """The share of blanks right, less a penalty per clue changed. Never below 0, or giving no grid would pay better."""
    puzzle, grid = problem["puzzle"], re.sub("[^0-9]+", "", find_answer(text))
    solution = grid if grid in solutions(puzzle) else problem["solution"]  # a user's puzzle may have several
    right = sum(clue == "0" and digit == wanted for clue, digit, wanted in zip(puzzle, grid, solution))
    changed = sum(clue not in ("0", digit) for clue, digit in zip(puzzle, grid))
    return max(0.0, right / puzzle.count("0") - penalty * changed) if len(grid) == 16 else 0.0


def sudoku_figures(problems: Problems, texts: list[str]) -> dict[str, float]:
    blanks = [problem["puzzle"].count("0") for problem in problems]
    right = [round(n * sudoku_reward(problem, text, penalty=0)) for n, problem, text in zip(blanks, problems, texts)]
    return {"cell_accuracy": sum(right) / max(1, sum(blanks))}


def parse_sudoku(row: dict[str, Any]) -> Problem:
    puzzle, solution = get(row, "puzzle"), get(row, "solution")
    if not re.fullmatch("[0-4]{16}", puzzle) or solution not in solutions("0" * 16):
        hint = "a spreadsheet rounds them and drops leading zeros unless the columns are text"
        raise ValueError(f"expected 16 digits 0-4 and a valid grid, not {puzzle!r:.30} and {solution!r:.30} ({hint})")
    if any(clue not in ("0", digit) for clue, digit in zip(puzzle, solution)) or "0" not in puzzle:
        raise ValueError(f"the clues {puzzle} " + ("contradict the solution" if "0" in puzzle else "leave no blank"))
    return {"puzzle": puzzle, "solution": solution}


def worked_example(problem: Problem) -> str:
    """Solve a puzzle aloud, always at a cell where only one digit fits."""
    grid, steps = problem["puzzle"], ""
    while "0" in grid:
        _, cell = min((-len(seen_from(cell, grid)), cell) for cell in range(16) if grid[cell] == "0")
        seen, digit = ", ".join(sorted(seen_from(cell, grid))), problem["solution"][cell]
        steps += f"Row {cell // 4 + 1}, column {cell % 4 + 1}: its row, column and box hold {seen}, so it is {digit}.\n"
        grid = grid[:cell] + digit + grid[cell + 1 :]
    return f"Example Sudoku: {problem['puzzle']}\n<reasoning>\n{steps}</reasoning>\n<answer>\n{grid}\n</answer>\n\n"


def load_sudoku(train_file: str, eval_file: str, is_training: bool) -> Splits:
    """Split by grid, not by puzzle: there are only 288 grids, and a model could learn them by heart."""
    grids = Random(0).sample(solutions("0" * 16), 288)
    test = read_problems(eval_file, parse_sudoku) if eval_file else sudoku_problems(grids[:88], 256, range(7, 10))
    tested = {digits for problem in test for digits in problem.values()}
    unseen = [grid for grid in grids if grid not in tested]
    by, usable = ("solution", unseen) if len(unseen) >= 100 else ("puzzle", grids)
    examples = [p for p in sudoku_problems(unseen or grids, 50, range(8, 9)) if p["puzzle"] not in tested][:3]
    train, shown = partial(sudoku_problems, usable, 10_600, range(7, 11)), {example[by] for example in examples}
    load = loader(train, lambda: test, parse_sudoku, itemgetter(by), lambda key: 0 if key in shown else 22)
    splits = load(train_file, "", is_training)  # validation: 22 puzzles from each of 12 grids, none of them shown
    if by == "puzzle":
        splits.notes.append("Warning: the test set covers too many grids to hold out; its score includes seen grids.")
    return replace(splits, preamble="".join(map(worked_example, examples)))


def sudoku_guess(problem: Problem, rng: Random) -> str:
    """A flawed teacher, who knows the solution but has a habit: in 70% of blanks it writes a 4 as a 1."""
    cells = zip(problem["puzzle"], problem["solution"])
    return TAGGED % "".join("1" if clue + digit == "04" and rng.random() < 0.7 else digit for clue, digit in cells)


COUNTDOWN = "Make {target} from the numbers {numbers}. Use each exactly once, with only +, -, *, / and parentheses."
SUDOKU = """Solve this 4x4 Sudoku, written row by row as 16 digits with 0 for a blank: {puzzle}
Keep the given digits, and fill the blanks so that every row, column and 2x2 box holds 1, 2, 3 and 4."""
TASKS = {
    "sudoku": Task(
        "sudoku",
        load_sudoku,
        lambda problem: SUDOKU.format(**problem) + FORMAT.format("the 16 digits of the solved grid"),
        sudoku_reward,
        is_correct=lambda problem, text: sudoku_reward(problem, text) == 1,
        defaults={"rounds": 625, "beta": 1.0, "temperature": 0.3},
        figures=sudoku_figures,
        demonstrate=sudoku_guess,
        tiny_prompt=itemgetter("puzzle"),
        tiny_load=lambda *files: replace(load_sudoku(*files), preamble=""),
        tiny_defaults=dict(warm_steps=1200, rounds=80, lr=1.3e-4, gen_length=20, block_length=10, eval_steps=20),
    ),
    "countdown": Task(
        "countdown",
        countdown_loader(largest=99, targets=range(10, 101)),
        lambda problem: COUNTDOWN.format(**problem) + FORMAT.format("the expression alone"),
        countdown_reward,
        is_correct=lambda problem, text: countdown_reward(problem, text) == 1,
        demonstrate=countdown_guess,
        tiny_prompt=lambda problem: f"{' '.join(map(str, sorted(problem['numbers'])[::-1]))}={problem['target']:2}",
        tiny_load=countdown_loader(largest=9, targets=range(1, 31)),
        tiny_defaults=dict(warm_steps=1000, rounds=160, prompts=16, temperature=1.3, lr_half_life=100),
    ),
    "gsm8k": question_task("gsm8k", GSM8K_TRAIN, GSM8K_TEST, gsm8k_reward, "%s"),
    "math": question_task("math", MATH_TRAIN, MATH_TEST, math_reward, r"\boxed{%s}", rounds=1000),
}
TASKS["math500"] = TASKS["math"]
