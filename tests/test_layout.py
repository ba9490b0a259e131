"""spg.py stands alone, the command runs the file that was started, and imports run one way."""

import ast
import graphlib
import importlib
import shutil
import sys

import pytest
from helpers import ENV, ROOT, lines, start

import spg
from spg_support import moved

# The project may be installed, so an empty folder alone would not keep its other files away.
ALONE = """
import runpy, sys
sys.path[:] = ["."] + [path for path in sys.path if path != sys.argv[-1]]
sys.modules.update(dict.fromkeys(["tasks", "spg_support", "transformers", "safetensors"]))
"""
BRIEFLY = ["--task", "sudoku", "--tiny", "--warm-steps", 150, "--rounds", 1, "--eval-limit", 1]


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """Runs code in a folder that holds only the three files. Returns its status and output."""
    monkeypatch.delitem(ENV, "PYTEST_ADDOPTS", raising=False)
    for name in ("spg.py", "test_spg.py", "examples/sorting.py"):
        shutil.copy(ROOT / name, tmp_path)

    def run(code):
        process = start("-c", ALONE + code, ROOT, cwd=tmp_path)
        said, errors = process.communicate()
        return process.returncode, said + errors

    return run


def test_the_method_s_tests_pass_alone(alone):
    status, said = alone("import pytest; sys.exit(pytest.main(['-q']))")
    assert status == 0 and " passed" in said, said


def test_the_sorting_example_learns_alone(alone):
    status, said = alone("sys.argv[1:] = []; runpy.run_path('sorting.py', run_name='__main__')")
    assert status == 0, said
    before, after = (float(word[:-1]) for word in said.split()[:8] if word.endswith("%"))
    assert after > before + 30


def test_the_command_says_what_it_lacks_alone(alone):
    status, said = alone("runpy.run_path('spg.py', run_name='__main__')")
    assert status == 1 and said.startswith("error: the command needs") and said.count("\n") == 1


def test_muon_says_what_it_lacks_alone(alone):
    status, said = alone("import spg; spg.make_optimizer({}, muon=True)")
    assert status == 1 and "ValueError: `muon` needs spg_support/" in said


@pytest.mark.parametrize("launcher", [[], ["-m", "cProfile", "-o", "profile"]])
def test_an_edited_copy_runs_its_own_code(tmp_path, launcher):
    """One edit is in the method, and one in a helper that the support package imports."""
    source = (ROOT / "spg.py").read_text("utf-8")
    source = source.replace("return per_copy.mean(dim=0)", "return per_copy.mean(dim=0) - 1000")
    source = source.replace("return min(max(share, 1), block_length)", "return 3")
    (tmp_path / "mine.py").write_text(source, "utf-8")

    process = start(*launcher, "mine.py", *BRIEFLY, "--out", "run", cwd=tmp_path)
    said, errors = process.communicate()
    assert process.returncode == 0, errors
    assert lines(tmp_path / "run/metrics.jsonl")[0]["elbo"] < -1000
    assert "with 3 step(s) each" in said


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


FILES = {module_of(path): path for path in [ROOT / "tasks.py", *ROOT.glob("spg_support/**/*.py")]}
GONE = {f"spg_support.{old}" for old in moved.MOVED if old not in moved.STILL_THERE}
MAY_IMPORT = {
    "shared": {"shared"},
    "grading": {"shared", "grading"},
    "data": {"shared", "grading", "data"},
    "tasks": {"shared", "grading", "data"},
    "model": {"shared", "model", "spg"},
    "run": {"shared", "grading", "data", "tasks", "model", "run", "spg"},
}


def imports_of(nodes):
    """Every module that these statements may load, and some names that are no modules."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(module):
    parts = module.split(".")
    return {1: parts[0], 2: "shared"}.get(len(parts)) or parts[1]


def test_imports_run_one_way():
    graph = {}
    for module, path in FILES.items():
        imported = set(imports_of(ast.walk(ast.parse(path.read_text("utf-8")))))
        graph[module] = imported & {*FILES, "spg"}
        assert {layer_of(name) for name in graph[module]} <= MAY_IMPORT[layer_of(module)], module
        assert not imported & GONE, module
    assert {layer_of(module) for module in FILES} == set(MAY_IMPORT)
    graphlib.TopologicalSorter(graph).prepare()  # This raises on a circle.


def test_only_the_command_s_functions_import_more_than_torch_and_tqdm():
    source = (ROOT / "spg.py").read_text("utf-8")
    method = ast.parse(source.partition("# ---- 8. The command")[0])
    imported = imports_of([*ast.walk(method), *ast.parse(source).body])
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"torch", "tqdm"}


def test_tasks_loads_no_torch():
    process = start("-c", "import sys, tasks; assert 'torch' not in sys.modules")
    errors = process.communicate()[1]
    assert process.returncode == 0, errors


def test_every_place_in_the_tables_exists_and_a_star_import_brings_their_names():
    for places in moved.MOVED.values():
        assert all(moved.load(place) for place in places)
    names = {}
    exec("from spg import *", names)
    assert names["elbo"] is spg.elbo and names["TASKS"] is importlib.import_module("tasks").TASKS
    assert not hasattr(spg, "no_such_name")
