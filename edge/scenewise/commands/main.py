"""The command-line parser. A subcommand's module is imported only when that subcommand runs."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.metadata import entry_points, version
from typing import NamedTuple, NoReturn

from scenewise.common.sanitization import redact_credentials
from scenewise.errors import ScenewiseError, build_missing_dependency_error

COMMANDS = {
    "classify": "label images, directories and videos",
    "run": "label camera frames and publish the labels",
    "camera": "send frames from a camera, video or directory",
    "watch": "print the labels that a runtime publishes",
    "keys": "generate CURVE keys for links between machines",
    "inspect": "show the contents of a model file",
    "bench": "measure inference time on this machine, by stage",
    "doctor": "check this machine, and a model, camera and endpoints",
}


class Command(NamedTuple):
    """A subcommand, implemented by the module `{package}.{name}`."""

    name: str
    summary: str
    package: str
    extra: str | None = None  # the pip extra that installs its dependencies


class _RedactingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exit with `message`, which may quote a camera URL, without the URL's credentials."""
        super().error(redact_credentials(message))


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit code."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("scenewise").setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names need not be valid Unicode
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        exit_code = args.run(args) or 0
        sys.stdout.flush()
        return exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `scenewise watch | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ScenewiseError, OSError) as error:
        print(f"scenewise: {error}", file=sys.stderr)
        return 1


def list_commands(include_plugins: bool = True) -> Iterator[Command]:
    """Yield the subcommands that plugins register as entry points, then the built-in ones."""
    for entry_point in entry_points(group="scenewise.commands") if include_plugins else ():
        for name, summary in entry_point.load().COMMANDS.items():
            yield Command(name, summary, entry_point.module, entry_point.name)
    for name, summary in COMMANDS.items():
        yield Command(name, summary, "scenewise.commands")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Return the parsed arguments, with the subcommand's function as `run`."""
    parser = _RedactingParser(
        prog="scenewise", description="Tells a vehicle what kind of scene its camera sees."
    )
    parser.add_argument("--version", action="version", version=version("scenewise"))
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    selected = argv[0] if argv else ""
    for name, summary, package, extra in list_commands(include_plugins=selected not in COMMANDS):
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name == selected:
            try:
                module = import_module(f"{package}.{name}")
            except ModuleNotFoundError as error:
                raise build_missing_dependency_error(f"`{name}`", error, extra) from error
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    if parser.parse_known_args(argv)[1] and selected in subparsers.choices:
        # Arguments are left over if a flag is between two positional arguments, which is allowed.
        return subparsers.choices[selected].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)
