"""Record the runs that a release stores, for test_released.py to open with later code.

    git worktree add ../release 80a97f6
    cd ../release && PYTHONPATH=.:tests python ../main/tests/released/record.py 80a97f6

It imports the release's code, and writes runs.tar.xz to a folder of that name beside this file.
The runs below suit the latest release. Git has this file as it was for each earlier one.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import conftest
import torch
from helpers import LETTERS, SMALL, letters

import spg
from experiments import baselines
from spg_support.grids import all_grids
from tasks import TASKS


def own_model():
    model, tokenizer = spg.load_llada("llada")
    torch.manual_seed(0)
    spg.add_lora(model, 4, 8)
    spg.train(LETTERS, model, tokenizer)


def d1():
    settings = spg.parse_flags(LETTERS, kind=baselines.Settings)[1]
    spg.train(LETTERS, None, None, *baselines.METHODS["d1"](), settings)


def sudoku():
    """The command, but for a reward that a random model can earn."""
    with patch.dict(TASKS, sudoku=replace(TASKS["sudoku"], reward=letters, defaults=SMALL)):
        spg.main()


def tiny():
    """The command, but the positions that a Sudoku never reaches start at 0, and so compress."""
    tiny_model = spg.tiny_model

    def with_zeros():
        model = tiny_model()
        model.wpe.weight.data[:-64] = 0
        return model

    with patch.object(spg, "tiny_model", with_zeros):
        spg.main()


SUDOKU = "--task sudoku --model llada --prompts 1 --updates 1 --denoise-steps 2 --eval-limit 2"
BRIEFLY = "--task sudoku --tiny --warm-steps 300 --rounds 6 --eval-every 2 --save-every 2"
RUNS = {  # how each is started, and its flags
    "tiny": (tiny, BRIEFLY),
    "lora": (lambda: spg.train(LETTERS), "--model llada --seed 3 --cache"),
    "own-model": (own_model, ""),
    "d1": (d1, "--model llada --method d1"),
    "sudoku": (sudoku, SUDOKU),
    "sudoku-file": (sudoku, f"{SUDOKU} --eval-data sudoku.csv"),
}


def record_run(name):
    """Leave a run that Ctrl-C stopped in round 4 in `name`, and an unbroken one in `name`-whole."""
    start, flags = RUNS[name]
    run_round = spg.Trainer.run_round

    def interrupted(trainer, problems, round):
        if round == 4:
            raise KeyboardInterrupt
        return run_round(trainer, problems, round)

    sys.argv = ["spg.py", *flags.split(), "--out", name]
    with patch.object(spg.Trainer, "run_round", interrupted), suppress(SystemExit):
        start()
    sys.argv[-1] = f"{name}-whole"
    start()
    Path(f"{name}-whole/checkpoint.safetensors").unlink()


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(sys.argv[1])
    target.mkdir(exist_ok=True)
    os.chdir(tempfile.mkdtemp())
    folders = SimpleNamespace(mktemp=lambda name: Path(tempfile.mkdtemp()))
    shutil.copytree(conftest.llada.__wrapped__(folders), "llada")

    # Sudoku's prompt needs a longer context, over which one head is quicker than four.
    config = conftest.CONFIG | {"max_sequence_length": 4096, "n_heads": 1}
    Path("llada/config.json").write_text(json.dumps(config))
    rows = [f"0{grid[1:]},{grid}\n" for grid in all_grids()[::4]]
    Path("sudoku.csv").write_text("".join(["puzzle,solution\n", *rows]))

    for name in RUNS:
        record_run(name)
    with tarfile.open(target / "runs.tar.xz", "w:xz", preset=9) as archive:
        for name in sorted(os.listdir()):
            archive.add(name)
