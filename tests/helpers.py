"""A task that a random model can earn rewards on, and ways to run it. As a script it trains."""

import itertools
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import spg
from spg_support import checkpoint
from spg_support.flags import as_flag
from tasks import Task, loader

ROOT = Path(__file__).parent.parent
ENV = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}", "OMP_NUM_THREADS": "1"}
if sys.platform == "linux":
    ENV["GLOO_SOCKET_IFNAME"] = "lo"  # so that ranks talk on loopback alone
CONFIG = spg.ARCHITECTURE | dict(rms_norm_eps=1e-5, rope_theta=500000.0)
CONFIG |= dict(d_model=32, n_heads=4, n_layers=2, mlp_hidden_size=48, max_sequence_length=512)
CONFIG |= dict(embedding_size=264, eos_token_id=256, mask_token_id=257)

SUDOKU = {"puzzle": "1030040221000020", "solution": "1234341221434321"}  # 9 blanks
SOLVED = {  # for each task, a problem and its answer
    "gsm8k": ({"question": "?", "answer": "18"}, "18"),
    "math": ({"question": "?", "answer": r"\frac{3}{4}"}, r"\boxed{\frac{3}{4}}"),
    "countdown": ({"numbers": [3, 5, 7], "target": 22}, "3 * 5 + 7"),
    "sudoku": (SUDOKU, SUDOKU["solution"]),
}


def tagged(answer):
    return f"<reasoning>\nFirst 2, then 9.\n</reasoning>\n<answer>\n{answer}\n</answer>"


def letters(problem, text):
    return sum(c.isascii() and c.isalpha() for c in text) / 8


def questions(numbers):
    return lambda: [{"question": f"{i}" + "?" * (i % 5)} for i in numbers]


SMALL = dict(
    gen_length=8, block_length=4, rounds=4, prompts=3, group_size=4, updates=2, lr=1e-2, lora_rank=4
)
SMALL |= dict(eval_every=2, save_every=2)
LETTERS = Task(
    "letters",
    loader(questions(range(7, 30)), questions(range(7)), dict),
    lambda problem: problem["question"],
    letters,
    lambda problem, text: letters(problem, text) > 0.5,
    defaults=SMALL,
    demonstrate=lambda problem, rng: "".join(rng.choices("ab12", k=rng.randint(3, 7))),
    tiny_defaults=SMALL | {"warm_steps": 4},
)


def run(*flags, task=LETTERS, **arguments):
    return spg.train(task, settings=spg.parse_flags(task, list(map(str, flags)))[1], **arguments)


def command(*flags):
    """What `python spg.py` does, in this process."""
    task, settings = spg.parse_flags(argv=list(map(str, flags)))
    return spg.train(task, settings=settings)


def refused(cause):
    """Expect an exit with one line that has this pattern in it."""
    return pytest.raises(SystemExit, match=f"^error: .*{cause}.*$")


def start(script, *flags, **options):
    command = [sys.executable, *map(str, [script, *flags])]
    return subprocess.Popen(
        command, env=ENV, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
    )


def make_trainer(
    folder, task=LETTERS, loss=spg.spg_loss, device="cpu", dtype=torch.float32, **changes
):
    """LLaDA with an adapter that is not zero, so that both of its matrices have gradients."""
    torch.manual_seed(0)
    model, tokenizer = spg.load_llada(folder, device, dtype)
    spg.add_lora(model, 4, 8)
    for name, p in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(p, std=0.05)
    return spg.Trainer(task, model, tokenizer, replace(spg.Settings(**SMALL), **changes), loss)


def best_at_validation(number):
    """LETTERS, on which only the validation with this number scores. The start's is number 0."""
    validation, calls = LETTERS.load("", "", True).validation, itertools.count()

    def is_correct(problem, text):
        return problem in validation and next(calls) // len(validation) == number

    return replace(LETTERS, is_correct=is_correct)


def gradient(trainer):
    return torch.cat([p.grad.flatten() for p in trainer.weights.values()])


def lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_lines(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def texts(path):
    return [row["completion"] for row in lines(path)]


def stored(folder, kind):
    """The weights of one kind in a run's checkpoint, as bytes that == can compare."""
    tensors = load_file(Path(folder, "checkpoint.safetensors"))
    of_kind = {name: t for name, t in tensors.items() if name.startswith(f"{kind}/")}
    return {name.split("/")[1]: t.numpy().tobytes() for name, t in of_kind.items()}


def rewrite(folder, part, **settings):
    """Change some of a checkpoint's "fixed" or "changeable" settings, and keep its format."""
    path = Path(folder, checkpoint.CHECKPOINT)
    with safe_open(path, "pt") as file:
        header = file.metadata()
    state = json.loads(header["state"])
    state[part] |= {as_flag(name): value for name, value in settings.items()}
    text = json.dumps(state)
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    sums = [checkpoint.checksum(text), json.loads(header["checksum"])[1]]
    save_file(tensors, path, header | {"state": text, "checksum": str(sums)})


def trainable(model):
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return {name: p.detach().cpu().numpy().tobytes() for name, p in weights.items()}


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def stop_at(round):
    """An `on_round` that presses Ctrl-C."""

    def on_round(metrics):
        if metrics["round"] == round:
            raise KeyboardInterrupt

    return on_round


def outcome(folder):
    """All that a run leaves, less its timings and the settings that name it."""
    folder = Path(folder)
    summary = json.loads((folder / "summary.json").read_text())
    return {
        "metrics": [row | {"seconds": None} for row in lines(folder / "metrics.jsonl")],
        "weights": {
            name: t.numpy().tobytes()
            for name, t in load_file(folder / "checkpoint.safetensors").items()
        },
        "answers": lines(folder / "generations.jsonl"),
        "completions": [lines(path) for path in sorted(folder.glob("completions/*"))],
        "answers before": lines(folder / "generations_before.jsonl"),
        "scores": (summary["before"], summary["after"]),
        "files": sorted(str(path.relative_to(folder)) for path in folder.rglob("*")),
    }


if __name__ == "__main__":
    spg.train(LETTERS)
