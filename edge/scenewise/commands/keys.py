"""`scenewise keys`: generate CURVE keys for links between machines."""

import argparse
from pathlib import Path

from scenewise.transport.keys import VEHICLE, generate_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", nargs="?", type=Path, default="keys", metavar="DIR", help="the output (keys)")
    add("--client", action="append", metavar="NAME", help="add a client; may be repeated (client)")


def run(args: argparse.Namespace) -> None:
    """Generate the missing keys, and print how to use each new key directory."""
    new_directories = generate_keys(args.directory, args.client or ["client"])
    for directory in new_directories:
        users = "`run` and `camera`" if directory.name == VEHICLE else "`watch` and `subscribe`"
        print(f"{directory}: copy it to that machine, and pass it to {users} as --keys")
    if not new_directories:
        print(f"{args.directory} has these keys already. To add a client, pass --client NAME.")
