"""Dividing problems into training, validation and test sets that do not overlap.

Two problems overlap when they have the same *key*: the same question, say, or the same solved grid.
"""

from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

from spg_support.data.files import Notes, Parser, read_problems
from spg_support.errors import InputError
from spg_support.task import Loader, Problem, Problems, Splits

Source = Callable[[], Problems]  # makes or downloads a built-in set
Fetch = Callable[[], Path]  # downloads a file
Groups = dict[Any, Problems]  # the problems that have each key

MAX_VALIDATION = 256


def loader(
    train: Source,
    test: Source,
    parse: Parser,
    key: Callable[[Problem], Any] = repr,
    share: Callable[[Any], int] = lambda key: 1,
    paper: Fetch | None = None,
) -> Loader:
    """Make a task's `load` from its built-in sets, which the user's files replace.

    `parse` reads a row of such a file. `share(key)` is the most problems that validation may take
    with one key, and 0 keeps that key for training. `paper` fetches `--eval-data paper`.
    """

    def load(train_file: str, eval_file: str, is_training: bool) -> Splits:
        # The user's files come first, so that a bad one fails before any download.
        notes: Notes = []
        own_problems = read_problems(train_file, parse, notes) if train_file and is_training else []
        test_set = read_test_set(eval_file, paper, parse, notes) if eval_file else test()
        if not is_training:
            return Splits(train=[], validation=[], test=test_set, notes=notes)

        # Whatever overlaps the test set leaves training.
        pool = own_problems or train()
        groups = group_by(key, pool)
        for problem in test_set:
            groups.pop(key(problem), None)
        if not groups:
            source = train_file or "the data"
            raise InputError(f"nothing is left to train on: all of {source} overlaps the test set")

        left_out = len(pool) - count_problems(groups)
        if left_out and train_file:
            rows = f"{left_out:,} of {len(pool):,} rows"
            notes.append(f"{train_file}: left out {rows}, which overlap the test set.")

        # Validation takes its part, and training has the rest.
        validation = take_validation(groups, min(len(test_set), MAX_VALIDATION), share)
        training = [problem for group in groups.values() for problem in group]
        return Splits(training, validation, test_set, notes=notes)

    return load


def read_test_set(eval_file: str, paper: Fetch | None, parse: Parser, notes: Notes) -> Problems:
    """Only a file of the user's own adds to the notes. A download needs no checking."""
    path = eval_path(eval_file, paper)
    return read_problems(path, parse, notes if path == eval_file else None)


def eval_path(eval_file: str, paper: Fetch | None) -> str | Path:
    """The file that --eval-data means. `paper` is fetched, unless a file has that name."""
    if eval_file != "paper" or Path(eval_file).is_file():
        return eval_file
    if paper is None:
        raise InputError("--eval-data paper: this task has no test set from the paper")
    return paper()


def group_by(key: Callable[[Problem], Any], problems: Problems) -> Groups:
    groups: Groups = {}
    for problem in problems:
        groups.setdefault(key(problem), []).append(problem)
    return groups


def count_problems(groups: Groups) -> int:
    return sum(len(group) for group in groups.values())


def take_validation(groups: Groups, size: int, share: Callable[[Any], int]) -> Problems:
    """Take up to `size` problems. Each key that gives any is removed from `groups` altogether."""
    validation: Problems = []
    spare = count_problems(groups) // 2  # training keeps at least half

    shuffled_keys = Random(0).sample(list(groups), len(groups))
    for key in shuffled_keys:
        wanted = min(share(key), size - len(validation))
        if not wanted:
            continue
        spare -= len(groups[key])
        if spare < 0:
            break
        validation += groups.pop(key)[:wanted]
    return validation
