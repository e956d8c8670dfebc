"""The `--json` and `--report` flags of `train` and `evaluate`."""

import argparse
import os
from pathlib import Path

from scenewise.common.atomic_write import check_writable
from scenewise.errors import ScenewiseError
from scenewise_trainer.report import REPORT_FILE_TYPE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print every metric as one JSON object")
    add("--report", type=Path, metavar="FILE.html", help="also write a self-contained HTML report")


def check_report_path(report_path: Path | None, model_path: Path) -> None:
    """Raise ScenewiseError unless a report may be written to `report_path`.

    The model may not exist yet, so it is protected by its path and not by its content.
    """
    if report_path is None:
        return
    if os.path.realpath(report_path) == os.path.realpath(model_path):
        raise ScenewiseError(f"--report {report_path} is the model's path. Give another path.")
    check_writable(report_path, REPORT_FILE_TYPE)
