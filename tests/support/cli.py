"""Run the `scenewise` command line in this process, which saves seconds of imports."""

import io
import logging
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from scenewise.commands.main import main


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str  # includes log records

    @property
    def output(self):
        return self.stdout + self.stderr


def run_cli(*arguments):
    """Run `scenewise ARGUMENTS...` and return its CommandResult. Arguments may be any objects."""
    stdout, stderr = io.StringIO(), io.StringIO()
    logging.root.addHandler(handler := logging.StreamHandler(stderr))
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            exit_code = main([str(argument) for argument in arguments])
    except SystemExit as exit_request:  # from argparse
        exit_code = exit_request.code
    finally:
        logging.root.removeHandler(handler)
    return CommandResult(exit_code, stdout.getvalue(), stderr.getvalue())
