"""Imports follow the layer order, and the board's commands import nothing that they do not need."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TRAINING_ONLY = {"sklearn", "scipy", "statsmodels", "skl2onnx", "onnx", "mpi4py", "matplotlib"}
# A module or subpackage may import only those that come before it.
LAYERS = {
    "edge/scenewise": """
        errors common backends imaging media model_format features decision quality inference
        transport pipeline sources batch diagnostics runtime doctor commands __init__ __main__
    """,
    "export/scenewise_export": "__init__ graph_builder backbones heads model_writer",
    "trainer/scenewise_trainer": """
        __init__ mpi grouping datasets recipe augmentation extraction attribution evaluation
        active_learning report fitting grid distillation training commands
    """,
}


@cache
def list_imports(path):
    """Return the dotted name of everything that the file imports, also inside functions."""
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which these tests cannot follow"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def find_importers(pattern, modules):
    """Return the names of the files that match the glob `pattern` and import any of `modules`."""
    paths = list(ROOT.glob(pattern))
    assert paths
    prefixes = tuple(f"{module}." for module in modules)
    return {
        path.name
        for path in paths
        if any(f"{name}.".startswith(prefixes) for name in list_imports(path))
    }


def find_layer_dependencies(package):
    """Return, for each top-level module or subpackage of `package`, the others that it imports."""
    dependencies = defaultdict(set)
    for path in package.rglob("*.py"):
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        names = (name.split(".") for name in list_imports(path))
        imported = {name[1] for name in names if name[0] == package.name and name[1:]}
        dependencies[layer] |= imported - {layer}
    assert any(dependencies.values())
    return dependencies


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("pattern", "forbidden"),
    [
        ("edge/**/*.py", {"scenewise_trainer", "scenewise_export", *TRAINING_ONLY}),
        ("export/**/*.py", {"scenewise_trainer", "mpi4py"}),
        ("trainer/**/*.py", {"scenewise.commands.main", "scenewise.__main__"}),
        ("edge/scenewise/decision/*.py", {"time", "zmq"}),
    ],
)
def test_forbidden_modules_are_not_imported(pattern, forbidden):
    assert not find_importers(pattern, forbidden)


@pytest.mark.parametrize(
    ("directory", "higher_packages"), [("edge", "trainer|export"), ("export", "trainer")]
)
def test_no_string_names_a_higher_package(directory, higher_packages):
    """A module name in a string can be imported too, and the syntax tree does not show that."""
    paths = list(ROOT.glob(f"{directory}/**/*.py"))
    assert paths
    pattern = re.compile(rf"_({higher_packages})\b")
    assert not [path for path in paths if pattern.search(path.read_text("utf-8"))]


@pytest.mark.parametrize("package", LAYERS)
def test_imports_follow_the_layer_order(package):
    layers = LAYERS[package].split()
    for layer, dependencies in find_layer_dependencies(ROOT / package).items():
        assert dependencies <= set(layers[: layers.index(layer)]), layer


def test_only_one_file_imports_mpi4py():
    assert find_importers("trainer/**/*.py", {"mpi4py"}) == {"cluster.py"}


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], ["watch", "--help"]])
def test_light_commands_import_no_heavy_library(arguments):
    log = run_python("-X", "importtime", "-m", "scenewise", *arguments).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "scenewise.commands.main" in imported
    assert not imported & {"numba", "cv2", "onnxruntime", *TRAINING_ONLY}


@pytest.mark.slow
def test_trainer_registers_its_commands_but_board_commands_do_not_import_it():
    code = """if True:
        import sys
        from scenewise.commands.main import main, parse_arguments
        parse_arguments(["watch"])
        assert "scenewise_trainer" not in sys.modules
        main(["--help"])
    """
    listed_commands = set(re.findall(r"\n +(\w+)", run_python("-c", code).stdout))
    assert {"train", "evaluate", "starter", "fetch", "run"} <= listed_commands


@pytest.mark.slow
def test_trainer_imports_without_a_warning_from_any_library():
    assert not run_python("-c", "import scenewise_trainer.commands.train").stderr
