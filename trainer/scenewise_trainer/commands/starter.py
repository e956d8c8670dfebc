"""`scenewise starter`: a pretrained model of eight outdoor scenes, with no training."""

import argparse
from pathlib import Path

from scenewise_trainer.training.starter import write_starter_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    parser.add_argument(
        "--out", type=Path, default="outdoor.model", metavar="MODEL", help="(default: %(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    """Write the starter model, and print its classes and its limits."""
    manifest = write_starter_model(args.out)
    print(f"Wrote {args.out}, which knows {', '.join(manifest.classes)}.")
    print(
        "It learned from Oliva and Torralba's daytime photographs, taken from the ground. "
        "Train on your own camera's images before a vehicle acts on its labels."
    )
