r"""The four tasks of the SPG paper: their data, prompts and rewards. docs/tasks.md is the reference.

RL learns whatever the reward pays for, so training and testing share one verdict, a right answer always outranks a
wrong one, and model text is data: it is parsed within fixed limits and never run. In reading order: what a task is,
finding and comparing answers, reading data, then GSM8K and MATH, Countdown and Sudoku.
"""

import csv
import gzip
import hashlib
import http.client
import io
import json
import math
import os
import random
import re
import sys
import tempfile
import urllib.request
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Context
from fractions import Fraction
from functools import cache, partial
from itertools import islice, permutations
from pathlib import Path
from typing import Any

from tqdm import tqdm

# ---- What a task is ----

Problem = dict[str, Any]


class InputError(ValueError):
    """A fault that the user can mend. The message is the one line that they see."""


@dataclass
class Splits:
    train: list[Problem]
    validation: list[Problem]
    test: list[Problem]
    preamble: str = ""  # goes before every prompt
    notes: list[str] = field(default_factory=list)  # lines to show the user


Loader = Callable[[str, str, bool], Splits]  # (training file or "", test file or "", whether the run trains)


@dataclass(frozen=True)
class Task:
    name: str
    load: Loader
    prompt: Callable[[Problem], str]  # the user's message, before the chat template
    reward: Callable[[Problem, str], float]
    is_correct: Callable[[Problem, str], bool]
    defaults: dict[str, Any] = field(default_factory=dict)  # settings of spg.py that differ for this task
    figures: Callable[[list[Problem], list[str]], dict[str, float]] = lambda problems, texts: {}  # beside accuracy
    demonstrate: Callable[[Problem, random.Random], str] | None = None  # an answer for the tiny model's warm start
    tiny_prompt: Callable[[Problem], str] | None = None
    tiny_load: Loader | None = None
    tiny_defaults: dict[str, Any] = field(default_factory=dict)

    def for_tiny(self) -> "Task":
        prompt, load = self.tiny_prompt or self.prompt, self.tiny_load or self.load
        return replace(self, prompt=prompt, load=load, defaults=self.tiny_defaults or self.defaults)

    def checked_reward(self, problem: Problem, text: str) -> float:
        """The reward, for certain a finite number: one NaN would spoil the advantages of its whole group."""
        try:
            if not math.isfinite(reward := self.reward(problem, text)):
                raise ValueError(f"{reward} is not a finite number")
        except Exception as error:
            raise InputError(f"the {self.name} reward failed on {problem!r:.200}: {error!r}") from error
        return float(reward)

    def score(self, problems: list[Problem], texts: list[str], verdicts: list[bool]) -> dict[str, Any]:
        """Accuracy with its 95% Wilson interval, which keeps a sensible width at 0% and 100%."""
        right, n, z = sum(verdicts), len(verdicts), 1.96
        centre, spread = right + z**2 / 2, z * math.sqrt(right * (n - right) / max(n, 1) + z**2 / 4)
        interval = [max(0.0, (centre - spread) / (n + z**2)), min(1.0, (centre + spread) / (n + z**2))]
        return {"accuracy": right / max(n, 1), "n": n, "interval": interval, **self.figures(problems, texts)}


# ---- Finding and comparing answers ----

MAX_LENGTH, MAX_BRACKETS, MAX_BITS = 500, 60, 4096  # an answer, or a power in it, beyond these is wrong unread
BOX = re.compile(r"boxed\s*\{")  # real answers often lose the backslash
# A word of prose or a unit, as opposed to a product of variables such as `xy` or `2abc`.
WORD = re.compile(
    r"(?:(?<![^\s,.:])[A-Za-z][a-z']{2,}|(?<![\\A-Za-z])(?:is|be|of|to|in|[Ss]o|[ckm]m|[km]g|m[lL]|ft|oz|lb|hr|sq)"
    r"|(?<=\d )[mgsL]$)\b(?:[/-][a-z]+)*(?:\^\{?[23]\}?)?[,.:]?"
)
# Each rewrite removes one kind of difference in spelling. They apply in order.
SYMBOLS = {"−": "-", "–": "-", "×": "*", "·": "*", "÷": "/", "π": r"\pi ", "√": r"\sqrt", "∞": r"\infty ", "²": "^2"}
MARKUP = [
    (r"(?<=[\d}])\s*\\(?:text|mbox|mathrm)\{\s*[a-hj-zA-Z]\}", " units"),  # a one-letter unit is no variable
    (r"\\(?:text\w*|mbox|math[bir]\w|operatorname|boxed)\s*\{([^{}]*)\}?", r" \1"),  # fonts
    (r",\\!\s*|\{,\}", ","),  # LaTeX's thousands separators
    (r"(\\\\)|\\(?:left|right|displaystyle|q?quad|[,;:! ()\[\]])|~", r"\1 "),  # sizes, spaces, delimiters
    (r"(?:\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|°)(?:\s*[CF]\b)?|\\?[$%€£¥`]", ""),  # degrees, currency, per cent
    (r"</?[a-z]*>|</[a-z]*|(?<!\S)\*\*(?=\S)|\*\*(?=[\s.]|$)|[\s.>]+$", ""),  # tags, bold, a final full stop
    (r"\\(?:times|cdot)", "*"),
    (r"\\div", "/"),
    (r"\\[dt]frac", r"\\frac"),
    (r"(?<![\\a-z])(sqrt|pi|sin|cos|tan|cot|sec|csc|log|ln)(?![a-z])", r"\\\1"),
    (r"\s+", " "),
]


def before_end(text: str) -> str:
    """A diffusion model fills every position, also those after its end-of-text token."""
    return text.partition("<|endoftext|>")[0].partition("<|eot_id|>")[0]


def find_answer(text: str) -> str:
    r"""The last \boxed{} of the last <answer> block, or that block's own text. With no block, any last box; or ""."""
    text = before_end(text)
    block = text.rpartition("<answer>")[2].partition("</answer>")[0].strip() if "<answer>" in text else ""
    *before, box = BOX.split(block or text)
    if not before:
        return block
    depth = 1
    for end, character in enumerate(box[: MAX_LENGTH + 1]):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return " ".join(box[:end].split()) or re.sub(r"\\?boxed\s*\{\s*\}", "", block)
    return box.strip().partition("\n")[0]  # an unclosed box runs to the end of its line


def plain(answer: str) -> str:
    """Strip markup, units and prose. Of several lines or a sentence, keep the value that it ends on."""
    answer = next((line for line in reversed(answer.split("\n")) if re.search("[0-9]", line)), answer)
    if len(answer) > MAX_LENGTH or sum(map(answer.count, "([{")) > MAX_BRACKETS:
        return ""
    if not re.fullmatch(r"[0-9(][-+*/()0-9]*", answer):  # most answers have nothing to strip
        answer = answer.translate(str.maketrans(SYMBOLS))
        for pattern, replacement in MARKUP:
            answer = re.sub(pattern, replacement, answer)
        answer = re.sub(r"(?<=\d) (thousand|million|billion)\b", lambda word: SCALES[word[1]], answer).strip()
        is_working = (WORD.match(answer) or "=" in answer) and not re.search(r"\b(or|not|between)\b", answer)
        pieces = WORD.split(re.sub(r",? (?:or|and) ", " , ", answer))
        values = [piece.strip(" ,:") for piece in pieces if re.search(r"[0-9\\]", piece)]
        if values and " not " not in f" {answer} ":
            answer = values[-1] if is_working else ", ".join(values)  # so a hedge is a list, and equals no value
    return answer


SCALES = {"thousand": "*10^3", "million": "*10^6", "billion": "*10^9"}


def evaluate(text: str) -> Fraction | None:
    r"""The value of a plain or LaTeX expression, by recursive descent. None if it has none.

    Arithmetic is exact, and roots have 60 digits. A letter or \pi stands for a fixed, arbitrary number, so `2k+2`
    and `2+2k` agree without any algebra.
    """
    text = re.sub(r"(\\frac *(?:\{[^{}]*\})?) *(\d)", r"\1{\2}", re.sub(r"\\frac *(\d)", r"\\frac{\1}", text))
    text = re.sub(r"(?<![\d.^])(\d+) *(\\frac\{\d+\}\{\d+\}| \d+/\d+)", r"(\1+\2)", text)  # a mixed number
    tokens = ["", *reversed(re.findall(r"[0-9]*\.?[0-9]+|\\?[a-z]{3,}|\\pi|\S", text))]  # a stack; "" is the end

    def total(closer: str) -> Fraction:
        value = product()
        while tokens[-1] in ("+", "-"):
            value += product()  # the sign is read as part of the next factor
        if tokens.pop() != closer:
            raise ValueError("unbalanced brackets")
        return value

    def product() -> Fraction:
        value = factor()
        while tokens[-1] in ("*", "/") or re.match(r"[A-Za-z({\[\\]", tokens[-1]):
            operator = tokens.pop() if tokens[-1] in ("*", "/") else "*"
            value = value * factor() if operator == "*" else value / factor()
        return value

    def factor() -> Fraction:
        sign = -1 if tokens[-1] in ("+", "-") and tokens.pop() == "-" else 1
        value = atom()
        return sign * (power(value, atom()) if tokens[-1] == "^" and tokens.pop() else value)

    def atom() -> Fraction:
        token = tokens.pop()
        if token in ("(", "[", "{"):
            return total({"(": ")", "[": "]", "{": "}"}[token])
        if token == r"\frac":
            return atom() / atom()
        if token == r"\sqrt":
            degree = atom() if tokens[-1] == "[" else Fraction(2)
            return power(atom(), 1 / degree)
        if re.fullmatch(r"[A-Za-z]|\\(pi|infty|theta|alpha|beta)", token):
            return Fraction(random.Random(token).uniform(1, 2))
        return Fraction(token) if "." in token else Fraction(int(token))

    try:
        return total("")
    except (ValueError, IndexError, ArithmeticError, RecursionError):
        return None


def power(base: Fraction, exponent: Fraction) -> Fraction:
    if max(abs(base.numerator), base.denominator).bit_length() * abs(exponent) > MAX_BITS:
        raise OverflowError("refused before it is computed: 9^{9^9} has 370 million digits")
    if exponent.denominator == 1:
        return base**exponent.numerator
    digits = Context(prec=60)
    return Fraction(digits.power(digits.divide(*base.as_integer_ratio()), digits.divide(*exponent.as_integer_ratio())))


def items(text: str, separator: str = ",") -> list[str]:
    """Split at the separators that are outside all brackets."""
    parts: list[str] = []
    for part in text.split(separator):
        is_inside = parts and sum(map(parts[-1].count, "([{")) > sum(map(parts[-1].count, ")]}"))
        parts.append(parts.pop() + separator + part if is_inside else part)
    return [part.strip() for part in parts]


def unfold(text: str) -> str:
    r"""Write sets and \pm as lists, a matrix as a tuple of rows, and 1,250 as 1250."""
    if matrix := re.fullmatch(r"(?:.*=)?(.*)\\begin\{[pb]matrix\}(.*?)(?:\\\\ ?)?\\end\{[pb]matrix\}", text):
        rows = [",".join(f"{matrix[1]}({cell})" for cell in row.split("&")) for row in matrix[2].split(r"\\")]
        return "((" + "),(".join(rows) + "))"
    text = re.sub(r"^\\\{(.*)\\\}$", r"\1", text.replace("±", r"\pm").replace("∪", r"\cup"))
    if not re.search(r"[(\[]", text):  # (12,102) is an interval
        text = re.sub(r"(?<![\d.])[1-9]\d{0,2}(?:[, ]\d{3})+(?!\d)", lambda match: re.sub("[, ]", "", match[0]), text)
    signed = (dict.fromkeys(item.replace(r"\pm", sign) for sign in "+-") for item in items(text))
    return ", ".join(item for choices in signed for item in choices)


def equivalent(given: str, reference: str) -> bool:
    """Whether two plain answers say the same, from the outside in: lists, equations, tuples, values, words."""
    for separator in (",", r"\cup"):  # in any order
        ours, theirs = items(given, separator), items(reference, separator)
        if len(ours) > 1 or len(theirs) > 1:
            return len(ours) == len(theirs) and all(any(equivalent(a, b) for a in ours) for b in theirs)
    ours, theirs = (re.split(r"(?<![<>!])=|\\in\b", text) for text in (given, reference))
    if len(ours) > 1 and len(theirs) > 1:
        return equivalent(ours[0], theirs[0]) and equivalent(ours[-1], theirs[-1])
    if len(theirs) > 1 and not re.fullmatch(r" *\\?[A-Za-z]+(\(.\))? *", theirs[0]):
        return False  # `x = 5` may be answered with `5`, but `x + y = 0` not with `0`
    given, reference = ours[-1].strip(), theirs[-1].strip()
    if re.fullmatch(r"[(\[].*,.*[)\]]", reference):  # in order, and with the same brackets
        ours, theirs = items(given[1:-1]), items(reference[1:-1])
        is_alike = given[:1] + given[-1:] == reference[0] + reference[-1] and len(ours) == len(theirs)
        return is_alike and all(map(equivalent, ours, theirs))
    if ("_" in given) != ("_" in reference):  # a number's base may go unsaid
        given, reference = (re.sub(r"(?<=\d)_\{?\d+\}?$", "", text) for text in (given, reference))
    value, wanted = evaluate(given), evaluate(reference)
    if value is not None and wanted is not None:
        # Many questions are "simplify this". An answer with more terms than the reference has left the work undone.
        terms, wanted_terms = (len(re.findall(r"[\w)}] *[-+]", text)) for text in (given, reference))
        return terms <= wanted_terms and abs(value - wanted) * 10**50 <= abs(wanted)
    given, reference = (re.sub(r"\s|[({] *(\w) *[)}]", r"\1", text).lower() for text in (given, reference))
    return given == reference != ""


# ---- Reading data ----

Parser = Callable[[dict[str, Any]], Problem]  # a file's row -> a problem; raises KeyError or ValueError on a bad one
Key = Callable[[Problem], Hashable]  # problems with equal keys must not be on both sides of a split


def download(url: str, sha256: str, flag: str) -> Path:
    """Fetch a file once, into the user's cache. Only a whole file with the right checksum ever gets its name."""
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}.get(sys.platform) or "~/.cache"
    folder = Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "spg"
    path = folder / f"{sha256[:12]}-{url.rpartition('/')[2]}"
    try:
        if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
            return path
        with urllib.request.urlopen(url, timeout=30) as response:
            with tqdm.wrapattr(response, "read", total=response.length, desc=path.name, leave=False) as stream:
                data = b"".join(iter(partial(stream.read, 1 << 16), b""))
        if hashlib.sha256(data).hexdigest() != sha256:
            raise OSError("wrong checksum: the file is cut short or altered")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # one for each process, as ranks download at once
            Path(scratch, "part").write_bytes(data)
            os.replace(Path(scratch, "part"), path)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"could not download {url} ({error}); pass a local copy with {flag} FILE") from error
    return path


def table_rows(text: str, parse: Parser) -> Iterator[Any]:
    """A dict for each row of a CSV or TSV file, and None for blank rows, the header and any title above it."""

    def rows(delimiter: str) -> Iterator[list[str]]:
        return csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)

    def is_header(cells: list[str]) -> bool:
        try:
            parse({cell.strip().lower(): "1" for cell in cells})
        except Exception as error:  # only the names are on trial, not the made-up values
            return not isinstance(error, KeyError)
        return True

    # The header is the first row that, split by one of the delimiters, names all the fields that the task needs.
    headers = []
    for delimiter in ",\t;":
        with suppress(csv.Error):
            headers += [(n, delimiter) for n, cells in enumerate(islice(rows(delimiter), 20)) if is_header(cells)]
    start, delimiter = min(headers, default=(0, max(",\t;", key=text.partition("\n")[0].count)))
    for n, cells in enumerate(rows(delimiter)):
        if n == start:
            names = cells
        elif n > start and "".join(cells[len(names) :]).strip():
            raise ValueError(f"more cells than the header has names; put quotes round a cell with {delimiter!r} in it")
        yield dict(zip(names, cells)) if n > start and "".join(cells).strip() else None


def read_problems(path: str | Path, parse: Parser = dict) -> list[Problem]:
    """Read JSONL, a JSON array, CSV or TSV, gzipped or not, and parse each row. Field names become lower case."""
    try:
        data = Path(path).expanduser().read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        try:
            text = data.decode(json.detect_encoding(data))  # UTF-8 or UTF-16, with or without a BOM
        except UnicodeDecodeError:
            text = data.decode("cp1252")
        if re.match(r"\s*\[\s*[{\[\]]", text):
            rows = iter(json.loads(text))
        elif re.match(r"\s*\{", text):
            rows = (json.loads(line) if line.strip() else None for line in io.StringIO(text, newline=None))
        else:
            rows = table_rows(text, parse)
    except (OSError, EOFError, ValueError, RecursionError, zlib.error) as error:
        raise InputError(f"{path}: cannot read it as JSONL, JSON, CSV or TSV: {error}") from error
    problems, number = [], 1
    try:
        for row in rows:
            if row is not None and not isinstance(row, dict):
                raise ValueError("expected an object with named fields")
            if row is not None and (problem := parse({name.strip().lower(): value for name, value in row.items()})):
                problems.append(problem)
            number += 1
    except (KeyError, ValueError, TypeError, RecursionError, csv.Error) as error:
        cause = f"no field {error} among {list(row)!s:.200}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}, row {number}: {cause}") from error
    if not problems:
        raise InputError(f"{path}: the file holds no problems")
    return problems


def get(row: dict[str, Any], *names: str) -> str:
    """The text of the field that goes by one of these names."""
    value = row[next((name for name in names if name in row), names[0])]
    if value is None or not str(value).strip():
        raise ValueError(f"the field {names[0]!r} is empty")
    return str(value).strip()


def split(pool: list[Problem], test: list[Problem], key: Key, per_key: int = 1, shown: Any = ()) -> Splits:
    """Drop the pool's leaks from the test set, then hold whole keys out of it for validation.

    Validation takes `per_key` problems of each such key, none of the `shown` keys, and at most half of the pool.
    """
    groups = defaultdict(list)
    for problem in pool:
        groups[key(problem)].append(problem)
    leaks = sum(len(groups.pop(key(problem), ())) for problem in test)
    if not groups:
        raise InputError("nothing is left to train on: every training problem overlaps the test set (--eval-data)")
    validation: list[Problem] = []
    size, spare = min(len(test), 256), (len(pool) - leaks) // 2
    for name in random.Random(0).sample(list(groups), len(groups)):
        if len(validation) < size and len(groups[name]) <= spare and name not in shown:
            spare -= len(groups[name])
            validation += groups.pop(name)[:per_key]
    notes = [f"Left out {leaks:,} of {len(pool):,} training problems that overlap the test set."] if leaks else []
    return Splits([problem for problem in pool if key(problem) in groups], validation[:size], test, notes=notes)


def loader(
    train: Callable[[], list[Problem]],
    test: Callable[[], list[Problem]],
    parse: Parser,
    key: Key = lambda problem: json.dumps(problem, sort_keys=True, default=str),
) -> Loader:
    """Make a task's `load` from its built-in sets. Neither is called unless the run needs it."""

    def load(train_file: str, eval_file: str, is_training: bool) -> Splits:
        pool = read_problems(train_file, parse) if train_file and is_training else []  # its faults before any download
        problems = read_problems(eval_file, parse) if eval_file else test()
        return split(pool or train(), problems, key) if is_training else Splits([], [], problems)

    return load


# ---- GSM8K and MATH ----

FORMAT = "Reply in this form:\n<reasoning>\nyour steps\n</reasoning>\n<answer>\n{}\n</answer>"
TAGS = ("<reasoning>", "</reasoning>", "<answer>", "</answer>")
GSM8K = "https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
MATH = "https://media.githubusercontent.com/media/openai/prm800k/7ecc794703b2877f63226f2477a49b34f9b25163/prm800k/math_splits"
SHA256 = {
    f"{GSM8K}/train.jsonl": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
    f"{GSM8K}/test.jsonl": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    f"{MATH}/train.jsonl": "90d96daeac3fe343ebb1e22ce93dd99690f75983e957f88de42f87cffe1e8076",
    f"{MATH}/test.jsonl": "35dc41080a3680858b27fa7e0533d2d547825316fc5dafe5d316f4ccc5a06132",
}


def answer_is_correct(problem: Problem, text: str) -> bool:
    given, reference = plain(find_answer(text)), plain(str(problem["answer"]))
    return given != "" and (given == reference or equivalent(unfold(given), unfold(reference)))


def gsm8k_reward(problem: Problem, text: str) -> float:
    """2 if correct, 0.5 for an integer, and 0.125 for each tag that appears once."""
    is_integer = re.fullmatch(r"-?[0-9]+(\.0+)?", unfold(plain(find_answer(text)))) is not None
    tags = sum(before_end(text).count(tag) == 1 for tag in TAGS)
    return 2 * answer_is_correct(problem, text) + 0.5 * is_integer + 0.125 * tags


def math_reward(problem: Problem, text: str) -> float:
    """2 if correct, 0.5 for the answer tags and 0.25 for a box, on top of 0.25."""
    text = before_end(text)
    has_tags, has_box = "</answer>" in text.partition("<answer>")[2], r"\boxed" in text
    return 2 * answer_is_correct(problem, text) + 0.25 + 0.5 * has_tags + 0.25 * has_box


def parse_gsm8k(row: dict[str, Any]) -> Problem:
    question, answer = get(row, "question", "problem"), get(row, "answer").rpartition("####")[2]
    if not re.fullmatch(r"-?[0-9]*\.?[0-9]+(/[1-9][0-9]*)?", number := unfold(plain(answer))):
        raise ValueError(f"the answer {answer.strip()!r:.60} is not a number such as 1250 or -2.5")
    return {"question": question, "answer": number}


def parse_math(row: dict[str, Any]) -> Problem:
    if "unique_id" in row and row.get("answer", "?") in ("", None):
        return {}  # the published training file has a few rows without an answer: skip them
    return {"question": get(row, "question", "problem"), "answer": get(row, "answer")}


def question_task(name: str, source: str, parse: Parser, reward: Callable[[Problem, str], float], form: str) -> Task:
    """GSM8K and MATH differ only in their data, their format bonus and the `form` of an answer."""

    def published(part: str, flag: str) -> list[Problem]:
        rows = read_problems(download(f"{source}/{part}.jsonl", SHA256[f"{source}/{part}.jsonl"], flag))
        # This copy of MATH's training file also holds the original test problems that MATH-500 left over.
        return [problem for row in rows if row.get("unique_id", part).startswith(part) and (problem := parse(row))]

    def tiny_load(train_file: str, eval_file: str, is_training: bool) -> Splits:
        splits = load(train_file, eval_file, is_training)
        return replace(splits, notes=[*splits.notes, f"The tiny model cannot learn {name}: this checks the pipeline."])

    train, test = partial(published, "train", "--train-data"), partial(published, "test", "--eval-data")
    load = loader(train, test, parse, key=lambda problem: "".join(problem["question"].split()))
    return Task(
        name,
        load,
        lambda problem: f"{problem['question']}\n\n{FORMAT.format(form % 'the final answer')}",
        reward,
        answer_is_correct,
        demonstrate=lambda problem, rng: f"<answer>{form % problem['answer']}</answer>",
        tiny_prompt=lambda problem: problem["question"],
        tiny_load=tiny_load,
    )


# ---- Countdown ----


def countdown_reward(problem: Problem, text: str) -> float:
    """1 if correct, 0.1 for an expression of the right numbers with another value."""
    expression = re.sub(r"^[0-9]+ *=|= *-?[0-9.]+$", "", plain(find_answer(text)))  # what it claims to equal is ignored
    expression = re.sub(r"(?<=[\d)]) ?x ?(?=[\d(])", "*", expression)
    if not re.fullmatch(r"(?:[-+*/()\[\]{} 0-9]|\\frac *\{)+", expression):
        return 0.0
    if sorted(map(int, re.findall("[0-9]+", expression))) != sorted(problem["numbers"]):
        return 0.0
    value = evaluate(expression)
    return 0.0 if value is None else 1.0 if value == problem["target"] else 0.1


def countdown_problems(count: int, largest: int, targets: range) -> list[Problem]:
    """A uniform target, then three numbers from 1 to `largest`, redrawn until they can make it."""

    def results(a: int, b: int) -> list[int]:  # with three numbers, no solution needs a fraction or a negative step
        return [a + b, abs(a - b), a * b] + ([max(a, b) // min(a, b)] if a * b and max(a, b) % min(a, b) == 0 else [])

    rng, problems = random.Random(count), []
    makes: dict[int, list[list[int]]] = defaultdict(list)  # most draws miss the target, so each is kept for another
    for target in rng.choices(targets, k=count):
        while not makes[target]:
            a, b, c = numbers = rng.choices(range(1, largest + 1), k=3)
            for value in {
                v for x, y, z in ((a, b, c), (a, c, b), (b, c, a)) for w in results(x, y) for v in results(w, z)
            }:
                makes[value].append(numbers)
        problems.append({"numbers": makes[target].pop(), "target": target})
    return rng.sample(problems, count)


def countdown_loader(largest: int, targets: range) -> Loader:
    def key(problem: Problem) -> Hashable:
        return *sorted(problem["numbers"]), problem["target"]

    def test() -> list[Problem]:
        return list({key(problem): problem for problem in countdown_problems(5000, largest, targets)}.values())[:256]

    return loader(partial(countdown_problems, 20_000, largest, targets), test, parse_countdown, key)


def parse_countdown(row: dict[str, Any]) -> Problem:
    numbers, target = get(row, "numbers", "nums", "input"), get(row, "target", "output")
    parts = re.split(r"[,;\s]+", numbers.strip("[]() ").replace("'", ""))
    if len(parts) < 2 or not all(re.fullmatch(r"[0-9]+(\.0+)?", part) for part in [*parts, target.removeprefix("-")]):
        raise ValueError(f"expected two or more whole numbers and a whole target, not {numbers!r} and {target!r}")
    return {"numbers": [int(Fraction(part)) for part in parts], "target": int(Fraction(target))}


def countdown_prompt(problem: Problem) -> str:
    return (
        f"Make {problem['target']} from the numbers {problem['numbers']}. Use each number exactly once, with only "
        f"+, -, *, / and parentheses.\n\n{FORMAT.format('the expression alone')}"
    )


def countdown_guess(problem: Problem, rng: random.Random) -> str:
    """A random expression of the right numbers. It ignores the target, so only RL can teach the model to hit it."""
    first, *rest = rng.sample(problem["numbers"], len(problem["numbers"]))
    return f"<answer>{first}{''.join(rng.choice('+-*/') + str(number) for number in rest)}</answer>"


# ---- Sudoku: a 4x4 grid is 16 digits, row by row, with 0 for a blank ----


@cache
def sudoku_grids() -> list[str]:
    """All 288 valid grids."""
    grids = [""]
    for cell in range(16):
        grids = [
            grid + digit for grid in grids for digit in "1234" if digit not in seen_from(cell, grid.ljust(16, "0"))
        ]
    return grids


def seen_from(cell: int, grid: str) -> list[str]:
    """The digits in a cell's row, column and 2x2 box."""
    row, column = divmod(cell, 4)
    corner = row // 2 * 8 + column // 2 * 2
    digits = grid[4 * row : 4 * row + 4] + grid[column::4] + grid[corner : corner + 2] + grid[corner + 4 : corner + 6]
    return sorted(set(digits) - {"0"})


def solves(grid: str, puzzle: str) -> bool:
    return grid in sudoku_grids() and all(clue in ("0", digit) for clue, digit in zip(puzzle, grid))


def sudoku_problems(grids: list[str], count: int, blanks: range) -> list[Problem]:
    """Distinct puzzles with exactly one solution, from each of the grids in turn."""
    having = {(i, d): {grid for grid in sudoku_grids() if grid[i] == d} for i in range(16) for d in "1234"}
    rng, solutions = random.Random(count), dict[str, str]()
    while len(solutions) < count:
        grid, clues = grids[len(solutions) % len(grids)], rng.sample(range(16), 16 - rng.choice(blanks))
        if len(set.intersection(*(having[i, grid[i]] for i in clues))) == 1:
            solutions["".join(grid[i] if i in clues else "0" for i in range(16))] = grid
    return [{"puzzle": puzzle, "solution": solution} for puzzle, solution in solutions.items()]


def sudoku_answer(text: str) -> str:
    digits = re.sub("[^0-9]+", "", find_answer(text))
    return digits if len(digits) == 16 else ""


def blanks_right(problem: Problem, text: str) -> int:
    puzzle, grid = problem["puzzle"], sudoku_answer(text)
    solution = grid if solves(grid, puzzle) else problem["solution"]  # a user's puzzle may have several solutions
    return sum(clue == "0" and digit == wanted for clue, digit, wanted in zip(puzzle, grid, solution))


def sudoku_reward(problem: Problem, text: str) -> float:
    """The share of blanks that are right, less 1/4 for each clue changed. Only a solution earns 1."""
    changed = sum(clue not in ("0", digit) for clue, digit in zip(problem["puzzle"], sudoku_answer(text)))
    # Never below 0, the reward for giving no grid: or else a weak model would learn to stop answering.
    return max(0.0, blanks_right(problem, text) / problem["puzzle"].count("0") - changed / 4)


def sudoku_figures(problems: list[Problem], texts: list[str]) -> dict[str, float]:
    blanks = sum(problem["puzzle"].count("0") for problem in problems)
    return {"cell_accuracy": sum(map(blanks_right, problems, texts)) / max(blanks, 1)}


def parse_sudoku(row: dict[str, Any]) -> Problem:
    puzzle, solution = ("".join(cell.split()) for cell in (get(row, "puzzle"), get(row, "solution")))
    for name, digits in (("puzzle", puzzle), ("solution", solution)):
        if not re.fullmatch("[0-4]{16}", digits):
            hint = "a spreadsheet may have rounded it or dropped its leading zeros; keep the column as text"
            raise ValueError(f"the {name} {digits!r:.40} is not 16 digits from 0 to 4 ({hint})")
    if not solves(solution, puzzle):
        fault = "contradicts the clues" if solution in sudoku_grids() else "is not a valid grid (was it rounded?) for"
        raise ValueError(f"the solution {solution} {fault} {puzzle}")
    if "0" not in puzzle:
        raise ValueError("the puzzle has no blank")
    return {"puzzle": puzzle, "solution": solution}


def worked_example(problem: Problem) -> str:
    """Solve a puzzle aloud, always at a cell where only one digit fits."""
    grid, steps = problem["puzzle"], ""
    while blanks := [cell for cell in range(16) if grid[cell] == "0"]:
        cell = max(blanks, key=lambda cell: len(seen_from(cell, grid)))
        seen, digit = ", ".join(seen_from(cell, grid)), problem["solution"][cell]
        steps += f"Row {cell // 4 + 1}, column {cell % 4 + 1}: its row, column and box hold {seen}, so it is {digit}.\n"
        grid = grid[:cell] + digit + grid[cell + 1 :]
    return f"Puzzle: {problem['puzzle']}\n<reasoning>\n{steps}</reasoning>\n<answer>\n{grid}\n</answer>\n\n"


def load_sudoku(train_file: str, eval_file: str, is_training: bool) -> Splits:
    """Split by grid, not by puzzle: with only 288 grids, a model could learn the answers by heart."""
    grids = random.Random(0).sample(sudoku_grids(), 288)
    test = read_problems(eval_file, parse_sudoku) if eval_file else sudoku_problems(grids[:88], 256, range(7, 10))
    tested = {problem[name] for problem in test for name in ("puzzle", "solution")}
    unseen = [grid for grid in grids if grid not in tested]
    by = "solution" if len(unseen) >= 100 else "puzzle"
    examples = [p for p in sudoku_problems(unseen or grids, 50, range(8, 9)) if p["puzzle"] not in tested][:3]
    splits = Splits([], [], test)
    if is_training:
        usable = unseen if by == "solution" else grids
        pool = read_problems(train_file, parse_sudoku) if train_file else sudoku_problems(usable, 10_600, range(7, 11))
        splits = split(pool, test, lambda problem: problem[by], per_key=22, shown={p[by] for p in examples})
    if by == "puzzle":
        splits.notes.append("Warning: the test set covers too many grids to hold out; its score includes seen grids.")
    return replace(splits, preamble="Three solved 4x4 Sudoku puzzles:\n\n" + "".join(map(worked_example, examples)))


def sudoku_prompt(problem: Problem) -> str:
    return (
        "Solve this 4x4 Sudoku. It is written row by row as 16 digits, with 0 for a blank. Keep the given digits, and "
        "fill the blanks so that every row, column and 2x2 box holds 1, 2, 3 and 4.\n\n"
        f"{FORMAT.format('the 16 digits of the solved grid')}\n\nPuzzle: {problem['puzzle']}"
    )


def sudoku_guess(problem: Problem, rng: random.Random) -> str:
    """A flawed teacher: 60% of the time it fills each row with its missing digits in order, ignoring the columns."""
    rows = re.findall("....", problem["puzzle"])
    missing = (digit for row in rows for digit in "1234" if digit not in row)
    guess = re.sub("0", lambda blank: next(missing), problem["puzzle"])
    return f"<answer>{guess if rng.random() < 0.6 else problem['solution']}</answer>"


TASKS = {
    "sudoku": Task(
        "sudoku",
        load_sudoku,
        sudoku_prompt,
        sudoku_reward,
        is_correct=lambda problem, text: solves(sudoku_answer(text), problem["puzzle"]),
        defaults={"rounds": 625, "beta": 1.0, "temperature": 0.3},
        figures=sudoku_figures,
        demonstrate=sudoku_guess,
        tiny_prompt=lambda problem: problem["puzzle"],
        tiny_load=lambda *request: replace(load_sudoku(*request), preamble=""),
    ),
    "countdown": Task(
        "countdown",
        countdown_loader(99, range(10, 101)),
        countdown_prompt,
        countdown_reward,
        is_correct=lambda problem, text: countdown_reward(problem, text) == 1,
        demonstrate=countdown_guess,
        tiny_prompt=lambda problem: f"{' '.join(map(str, problem['numbers']))}={problem['target']:2}",
        tiny_load=countdown_loader(9, range(1, 31)),
    ),
    "gsm8k": question_task("gsm8k", GSM8K, parse_gsm8k, gsm8k_reward, "%s"),
    "math": replace(question_task("math", MATH, parse_math, math_reward, r"\boxed{%s}"), defaults={"rounds": 1000}),
}
TASKS["math500"] = TASKS["math"]
