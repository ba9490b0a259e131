"""spg.py, copied to an empty folder, runs its demo and the program that docs/training.md shows."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, refused
from safetensors.torch import load_file, save_file

import spg

# The project may be installed, so its other modules are made to fail on import.
ALONE = "import sys\nsys.modules['tasks'] = sys.modules['spg_support'] = None\n"


def run_alone(program, *flags):
    shutil.copy(ROOT / "spg.py", "spg.py")
    env = os.environ | {"PYTHONPATH": "", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", ALONE + program, *flags]
    return subprocess.run(command, env=env, text=True, capture_output=True)


def test_it_trains_an_adapter_on_a_reward_of_your_own(llada, here):
    shutil.copytree(llada, spg.LLADA)  # A folder of that name stands in for the download.
    page = (ROOT / "docs" / "training.md").read_text("utf-8")
    program, loading = re.findall(r"```python\n(.*?)```", page, re.DOTALL)

    done = run_alone(program)
    assert done.returncode == 0, done.stderr

    # Every B starts at zero, so each of these has been trained.
    weights = {name: weight.clone() for name, weight in load_file("lora.safetensors").items()}
    trained = [weight for name, weight in weights.items() if "lora_B" in name]
    assert len(trained) == 8 and all(weight.any() for weight in trained)

    # The page's way to load them fails without the adapter, and on a file that lacks any of it.
    model, _ = spg.load_llada(spg.LLADA)
    names = {"model": model, "load_file": load_file}
    with pytest.raises(RuntimeError, match="Unexpected"):
        exec(loading, names)

    spg.add_lora(model, rank=128, alpha=64)
    exec(loading, names)
    assert all(model.get_parameter(name).equal(weight) for name, weight in weights.items())

    save_file({name: weights[name] for name in list(weights)[1:]}, "lora.safetensors")
    with pytest.raises(RuntimeError, match="Missing"):
        exec(loading, names)


def test_its_command_names_what_it_lacks(here):
    done = run_alone("import spg\nspg.main()")
    assert done.returncode == 1
    assert re.fullmatch(r"error: .*spg_support.*--demo\n", done.stderr)


def test_its_demo_learns_and_writes_nothing(here):
    done = run_alone("sys.dont_write_bytecode = True\nimport spg\nspg.main()", "--demo")
    before, after = map(float, re.findall(r"([\d.]+)% correct.* \d{6} -> \d{6}", done.stdout))
    assert after > before + 30
    assert os.listdir() == ["spg.py"]


def test_the_demo_goes_with_no_other_flag(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["spg.py", "--demo", "--omega=0"])
    with refused("--demo"):
        spg.main()


def test_the_demo_has_the_paper_s_recipe_and_tests_on_other_problems():
    for name in ("copies", "beta", "omega", "updates", "light_masking", "group_size"):
        assert getattr(spg.DEMO, name) == getattr(spg.Recipe(), name)
    assert spg.DEMO.gen_length // spg.DEMO.block_length > spg.DEMO.copies

    task = spg.Sorting()
    train, test = task.problems()
    assert len({problem["digits"] for problem in train + test}) == len(train) + len(test)
    grades = [task.grade({"digits": "301"}, text) for text in ("013", "310", "01", "012")]
    assert grades == [(1, True), (0, False), (0, False), (0, False)]
