"""spg.py, copied to an empty folder, runs its demo and the program that docs/training.md shows."""

import builtins
import os
import re
import shutil
import subprocess
import symtable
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
    before, after = map(float, re.findall(r"([\d.]+)%", done.stdout + done.stderr))
    assert after > before + 30
    assert os.listdir() == ["spg.py"]

    # Each step reveals one token, and changes no other.
    steps = re.findall(r"(?m)^ +([\d#]{6})$", done.stdout)
    assert [step.count("#") for step in steps] == [5, 4, 3, 2, 1, 0]
    assert all(re.fullmatch(step.replace("#", "."), steps[-1]) for step in steps)

    # The group has signal, and its figures are those of the answers beside them.
    digits = re.search(r"to (\d{6})", done.stdout)[1]
    group = [line.split() for line in done.stdout.splitlines() if re.match(r" +\d{6} ", line)]
    rewards = [list(answer) == sorted(digits) for answer, *_ in group]
    assert len(rewards) == 6 and len(set(rewards)) == 2
    for wanted, (answer, reward, advantage, _, _, *copies) in zip(rewards, group):
        assert float(reward) == wanted
        assert float(advantage) == pytest.approx(wanted - sum(rewards) / 6, abs=0.005)
        assert len(copies) == 2
        assert all(re.fullmatch(copy.replace("#", "."), answer) for copy in copies)


def test_the_demo_returns_the_scores_that_it_prints(monkeypatch, capsys):
    monkeypatch.setattr(spg.Sorting, "grade", lambda _, problem, text: (0, text[0] < "3"))
    before, after = spg.demo(warm_steps=30, rounds=1)
    assert 0 < before < 1
    assert re.findall(r"[\d.]+%", capsys.readouterr().out) == [f"{before:.1%}", f"{after:.1%}"]


@pytest.mark.parametrize(
    "name, value",
    [("cache", True), ("denoise_steps", 3), ("lr_warmup", 5), ("gen_length", 8), ("gen_length", 4)],
)
def test_the_demo_refuses_a_setting_that_it_cannot_obey(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        spg.demo(**{name: value})


def test_part_one_is_short_and_needs_only_the_tiny_model_of_part_two():
    one, two = (ROOT / "spg.py").read_text("utf-8").split("\n# ==== PART II")
    assert len(one.splitlines()) <= 450

    # Every name that a function takes from outside itself is a global or a builtin.
    tables = [symtable.symtable(one, "spg.py", "exec")]
    for table in tables:
        tables += table.get_children()
    used = {s.get_name() for table in tables for s in table.get_symbols() if s.is_global()}
    of_part_two = set(symtable.symtable(two.partition("\n")[2], "spg.py", "exec").get_identifiers())
    of_part_one = {s.get_name() for s in tables[0].get_symbols() if s.is_local()}
    assert used & of_part_two - of_part_one - set(dir(builtins)) == {"tiny_model", "TinyTokenizer"}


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
