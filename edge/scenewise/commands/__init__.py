"""The subcommands. Each module defines `add_arguments(parser)` and `run(args)`.

`run` returns the exit code, or None for 0. It makes the process-wide changes, delegates the
work to a lower package, and prints the result.
"""
