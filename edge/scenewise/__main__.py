"""The entry point of the `scenewise` command."""

import signal
import sys


def main() -> int:
    """Run the command line and return its exit status."""
    # SIGHUP reloads the models. Ignore it during the slow imports, when none is loaded yet.
    if sys.argv[1:2] == ["run"]:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from scenewise.commands.main import main as run_command

    return run_command()


if __name__ == "__main__":
    raise SystemExit(main())
