"""`--report`: one self-contained HTML page. Its libraries are imported only to write one."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from scenewise.common.atomic_write import FileType, write_atomic
from scenewise.errors import ScenewiseError
from scenewise.imaging.view import View
from scenewise.inference.model import Model
from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.evaluation.predictions import SamplePrediction

log = logging.getLogger(__name__)

# The start of templates/page.html, which is the same in every release.
_HEADER_PATTERN = re.compile(
    rb'\s*<!doctype html>\s*<html lang="en">\s*<head>\s*(<meta [^>]*>\s*)*<title>scenewise: model '
)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_HEADER_PATTERN.match(file.read(4096)))


REPORT_FILE_TYPE = FileType("a scenewise report", _is_report)


def write_report(
    path: Path,
    results: JsonObject,
    model: Model,
    view: View,
    predictions: Sequence[SamplePrediction],
) -> None:
    """Write the report of `results`, which `build_results` computed from `predictions`.

    Any failure is raised as a ScenewiseError, which says that the other outputs are valid.
    """
    try:
        from scenewise_trainer.report.page import render_page

        html = render_page(results, model, view, predictions)
        write_atomic(path, html.encode(), REPORT_FILE_TYPE)
    except Exception as error:
        cause = error if isinstance(error, ScenewiseError) else f"{error!r}. Fix that, and rerun."
        raise ScenewiseError(
            f"The model and the metrics are valid, but writing the report {path} failed: {cause}"
        ) from error
    log.info("Wrote %s", path)
