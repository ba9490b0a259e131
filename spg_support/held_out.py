"""A run's problems. Its test and its validation keep clear of all that its weights have seen."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from spg_support import stored
from spg_support.checkpoint import DATA, State, checksum_of_data, hash_of
from spg_support.data import Splits
from spg_support.origins import Start
from spg_support.show import say

if TYPE_CHECKING:
    from spg import Settings
    from tasks import Task


def limited(data: Splits, limit: int) -> Splits:
    """The splits with at most `limit` problems for validation and for the test; with 0, all."""
    if not limit:
        return data

    # Validation comes in runs of like problems, such as 22 of one grid, so we spread out over it.
    size = len(data.validation)
    count = min(limit, size)
    validation = [data.validation[i * size // count] for i in range(count)]
    data = replace(data, validation=validation, is_limited=count < size)
    is_whole = data.is_papers_test and limit >= len(data.test)
    return replace(data, test=data.test[:limit], is_papers_test=is_whole)


def with_trained_examples(task: Task, data: Splits, start: Start, is_training: bool) -> Splits:
    """Sudoku's worked examples depend on the test set. Weights keep those they trained with."""
    preambles = start.state.preambles
    if start.origin and task.name not in preambles:
        say("We cannot tell these weights' worked examples, so the prompt gets new ones.")
    if is_training:
        preambles.setdefault(task.name, data.preamble)

    preamble = preambles.get(task.name, data.preamble)
    if is_training and preamble == data.preamble:
        return data

    # Examples give their grids away. Only a split for training keeps any out, and only its own.
    def is_shown(problem: dict) -> bool:
        return str(data.key(problem)) in preamble

    start.state.seen += [hash_of(data, problem) for problem in data.test if is_shown(problem)]
    validation = [problem for problem in data.validation if not is_shown(problem)]
    return replace(data, preamble=preamble, validation=validation)


def without_seen(data: Splits, seen: set[str]) -> Splits:
    """The same, with a test of distinct problems that are not among these hashes."""
    distinct = data.distinct_test()
    unseen = [problem for problem in distinct if hash_of(data, problem) not in seen]
    left_out = len(distinct) - len(unseen)

    notes = list(data.notes)
    if len(distinct) < len(data.test):
        notes.append(f"{len(data.test) - len(distinct)} repeated test row(s) count once.")
    if left_out:
        notes.append(f"The test leaves out {left_out} problem(s) that the weights have seen.")
        data = replace(data, left_out=data.left_out + left_out, is_papers_test=False)
    return replace(data, test=unseen, notes=notes)


def without_trained(data: Splits, state: State) -> Splits:
    """The same, with no validation on what the weights train on, now or in an earlier run."""
    only_validated = set(state.only_validated or [])
    trained = set(state.seen) - only_validated
    trained |= {hash_of(data, problem) for problem in data.train}

    validation = [problem for problem in data.validation if hash_of(data, problem) not in trained]
    only_validated |= {hash_of(data, problem) for problem in validation}
    state.only_validated = sorted(only_validated - trained)

    notes = list(data.notes)
    left_out = len(data.validation) - len(validation)
    if left_out:
        notes.append(f"Validation leaves out {left_out} problem(s) that the weights have seen.")
    if left_out and not validation:
        notes.append("That leaves none, so this run keeps its last weights.")
    return replace(data, validation=validation, notes=notes)


def load(task: Task, s: Settings, start: Start, needs_warm_start: bool) -> Splits:
    """Read the sets that this run needs, and record in its state what its weights will see."""
    state = start.state
    is_training = needs_warm_start or not (s.eval_only or s.ask)

    # --ask needs none of the data, unless that is where its worked examples come from.
    kept = state.preambles.get(task.name, "")
    if s.ask and not is_training and (kept or not task.has_preamble):
        return Splits(train=[], validation=[], test=[], preamble=kept)

    # Data files may move before a run is resumed. It is their contents that count.
    data = task.load(s.train_data, s.eval_data, is_training)
    stored.upgrade_with_data(state, start.origin.state if start.origin else None, task, data)
    checksum = checksum_of_data(data)
    if state.fixed.setdefault(DATA, checksum) != checksum:
        raise ValueError(
            "--resume: the data differs from the run's. Give the files that it began with as"
            f" --train-data and --eval-data, or go on from its weights with --from-run {s.out}"
        )

    keeps_validation = start.origin and stored.vouches_for_validation(start.origin.state, data)
    if task.has_preamble and data.preamble:
        data = with_trained_examples(task, data, start, is_training)
    if not keeps_validation:
        data = without_trained(data, state)

    if not state.seen_all:
        unknown = "These weights have no full record, so we cannot tell what they have seen."
        data = replace(data, notes=[*data.notes, unknown])
    seen = {hash_of(data, problem) for problem in [*data.train, *data.validation]}
    state.seen = sorted(seen.union(state.seen))
    data = without_seen(data, set(state.seen))
    if not data.test and not s.ask:
        raise ValueError("--eval-data: the weights have seen every test problem")

    # On fewer problems, worse weights could take the place of the best by luck.
    validated = len(limited(data, start.old_limit).validation)
    data = limited(data, s.eval_limit)
    if state.best_round is not None and len(data.validation) < validated:
        source = f"the {validated} problems on which the run has chosen its best weights"
        raise ValueError(f"--eval-limit {s.eval_limit} is below {source}")
    return data
