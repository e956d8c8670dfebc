"""`scenewise train` in this process. Tests use it through the fixtures of tests/conftest.py."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import scenewise
from tests.support.cli import CommandResult, run_cli


@dataclass(frozen=True)
class TrainingResult(CommandResult):
    model_path: Path

    def load_model(self):
        assert self.exit_code == 0, self.output
        return scenewise.load(self.model_path)


def run_train_command(arguments, recipe, output_path, recipe_directory):
    """Train with the TOML text `recipe`, unless `arguments` has a --method. It may fail."""
    if not any(str(argument).startswith("--method") for argument in arguments):
        (recipe_path := recipe_directory / "recipe.toml").write_text(recipe, "utf-8")
        arguments = [*arguments, "--method", recipe_path]
    result = run_cli("train", *arguments, "--out", output_path)
    return TrainingResult(**vars(result), model_path=Path(output_path))


def train_into_directory(arguments, recipe, directory):
    """Train successfully, and save the model and the printed text for `read_training_result`."""
    result = run_train_command(arguments, recipe, directory / "trained.model", directory)
    assert result.exit_code == 0, result.output
    (directory / "output.json").write_text(json.dumps([result.stdout, result.stderr]))


def read_training_result(directory):
    stdout, stderr = json.loads((directory / "output.json").read_text())
    return TrainingResult(0, stdout, stderr, directory / "trained.model")


def list_path_arguments(arguments):
    """Return the existing paths among `arguments`, including those in `--flag=path`."""
    values = (re.sub(r"^--[\w-]+=", "", str(argument)) for argument in arguments)
    return [Path(value).resolve() for value in values if value and Path(value).exists()]
