"""Errors that a user can correct. Each message names the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class ScenewiseError(ValueError):
    """The base class. The command line prints it as one message, without a traceback."""


class BadFrame(ScenewiseError):
    """An image, a frame or a media file is unusable. The caller can continue with the next one."""


def build_missing_dependency_error(
    feature: str, error: ModuleNotFoundError, extra: str | None
) -> ScenewiseError:
    """Return an error that names the module that `feature` lacks, and the pip `extra` with it."""
    target = f".[{extra}]" if extra else "."
    return ScenewiseError(
        f"{feature} needs {error.name}, which is not installed. "
        f'In the scenewise source directory, run: pip install "{target}"'
    )


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the closest match to a misspelled `name`, or all `choices`."""
    choice_by_casefold = {choice.casefold(): choice for choice in choices}
    if matches := get_close_matches(name.casefold(), choice_by_casefold, n=1):
        return f"Did you mean {choice_by_casefold[matches[0]]!r}?"
    return f"Choose from: {', '.join(choice_by_casefold.values())}."
