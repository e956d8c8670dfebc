"""`--require`: the labels under which the vehicle is allowed to operate."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from scenewise.common.model_names import check_model_name, normalize_name
from scenewise.errors import ScenewiseError, format_suggestion
from scenewise.transport.label_message import LabelMessage

if TYPE_CHECKING:
    from scenewise.inference.model import Model

Requirements = dict[str, tuple[str, ...]]  # the allowed labels, by model name
# Of a grid's cells. It is not 0, because a few low-confidence cells are misclassified.
MAX_DISALLOWED_FRACTION = 0.05


def parse_requirements(arguments: Iterable[str]) -> Requirements:
    """Return the requirements in `--require` arguments of the form [MODEL=]LABEL[,LABEL]..."""
    requirements: Requirements = {}
    for argument in arguments:
        name, labels = argument.split("=", 1) if "=" in argument else ("", argument)
        if (name := normalize_name(name.strip())) in requirements:
            raise ScenewiseError(
                f"--require is given twice for {name or 'the model'}. "
                "List all of its labels in one argument, as in weather=clear,rain."
            )
        requirements[name] = tuple(label.strip() for label in labels.split(",") if label.strip())
    return requirements


def validate_requirements(requirements: Requirements, models: Mapping[str, object]) -> Requirements:
    """Return `requirements` with normalized names, after the checks that need no loaded model."""
    normalized = {
        normalize_name(name): tuple(map(normalize_name, labels))
        for name, labels in requirements.items()
    }
    for name, labels in normalized.items():
        check_model_name(name, models, "`require`")
        if not labels:
            raise ScenewiseError(
                f"`require` lists no label for {name or 'the model'}, so nothing would be allowed. "
                "List at least one, as in weather=clear,rain."
            )
    return normalized


def check_required_labels(requirements: Requirements, models: "Mapping[str, Model]") -> None:
    """Raise ScenewiseError if a required label is not a class of its model."""
    for name, labels in requirements.items():
        for label in labels:
            if label not in (classes := models[name].classes):
                raise ScenewiseError(
                    f"`require` lists {label!r}, but {name or 'the model'} has no such class. "
                    + format_suggestion(label, classes)
                )


def is_allowed(requirements: Requirements, message: LabelMessage) -> bool:
    """Return whether every required model has an allowed label in `message`.

    A model fails its requirement if its status is not `ok`, or if this camera does not run it.
    """
    results = message.get_model_results()
    return all(
        name in results
        and results[name].label in allowed_labels
        and _is_grid_allowed(results[name].grid, allowed_labels)
        for name, allowed_labels in requirements.items()
    )


def _is_grid_allowed(grid: Mapping[str, Any] | None, allowed_labels: tuple[str, ...]) -> bool:
    """Return whether a grid result, if there is one, meets a requirement.

    Most cells must have a label, every label must be allowed, and few cells may have a disallowed
    class as their `best`.
    """
    if not grid:
        return True
    cell_count = grid["rows"] * grid["columns"]
    labels = [label for row in grid["label"] for label in row if label]
    disallowed_count = sum(best not in allowed_labels for row in grid["best"] for best in row)
    is_mostly_allowed = 2 * len(labels) > cell_count and {*labels} <= {*allowed_labels}
    return is_mostly_allowed and disallowed_count <= MAX_DISALLOWED_FRACTION * cell_count
