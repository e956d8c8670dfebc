"""The entry point of attribution: from a model file and one frame to an `Explanation`."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from scenewise.common.atomic_write import check_writable, write_atomic
from scenewise.common.config_parser import check_range
from scenewise.common.formatting import format_percent
from scenewise.common.sanitization import escape_unprintable
from scenewise.decision.results import Result
from scenewise.decision.thresholds import apply_thresholds
from scenewise.errors import BadFrame, ScenewiseError
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import Region
from scenewise.inference.model_set import load
from scenewise.media.file_discovery import format_path, is_video
from scenewise.media.images.reader import read_image
from scenewise.media.recording import VideoReader
from scenewise_trainer.attribution import drawing
from scenewise_trainer.attribution.contributions import Explainer

_MAX_CAPTION_LENGTH = 24  # characters of a class name or a verdict


class ClassAttribution(NamedTuple):
    name: str
    score: float
    spatial: float  # the sum over all regions; with `non_spatial`, it adds up to the logit
    non_spatial: float


class Explanation(NamedTuple):
    timestamp_s: float | None  # None for an image file
    result: Result
    classes: list[ClassAttribution]  # the two with the highest scores, best first

    @property
    def verdict(self) -> str:
        """The status, followed by the label or by the reason for abstaining."""
        return f"{self.result.status}: {escape_unprintable(self.result.reason or self.result.best)}"


def explain_frame(
    model_path: Path,
    input_path: Path,
    output_path: Path,
    *,
    at_s: float | None = None,
    topic: str | None = None,
    rotate: int | None = None,
    region: Region | None = None,
    thresholds: Mapping[str, float] | None = None,
) -> Explanation:
    """Return the attribution of one frame's two best classes, and draw it to the PNG `output_path`.

    The frame is an image file, or the first frame of a video at or after `at_s`. `rotate`, `region`
    and `thresholds` override the model's. Raise ScenewiseError for an invalid argument.
    """
    if output_path.suffix.lower() != ".png":
        raise ScenewiseError(f"--out {output_path} is not a PNG. Give a name that ends in .png.")
    check_writable(output_path, drawing.EXPLANATION_FILE_TYPE)
    model = load(model_path, thresholds=thresholds)
    explainer, view = Explainer(model, str(model_path)), model.view.with_overrides(rotate, region)
    try:
        timestamp_s, frame = _read_frame(input_path, at_s, topic)
    except BadFrame as error:
        raise ScenewiseError(f"{format_path(input_path)}: {error}") from None
    result = apply_thresholds(model.predict(frame, view), model.thresholds)
    names = sorted(result.scores, key=lambda name: -result.scores[name])[:2]
    maps, non_spatial = explainer.compute_contributions(frame, view, names)
    scores, spatial = [result.scores[name] for name in names], maps.sum(axis=(1, 2)).tolist()
    classes = list(map(ClassAttribution, names, scores, spatial, non_spatial.tolist()))
    explanation = Explanation(timestamp_s, result, classes)
    overview, crop = drawing.draw_view(frame, view, model.extractor.settings.max_aspect)
    panels = [overview, *drawing.draw_heatmaps(crop, maps)]
    png = drawing.render_figure(panels, _build_captions(explanation))
    write_atomic(output_path, png, drawing.EXPLANATION_FILE_TYPE)
    return explanation


def _read_frame(path: Path, at_s: float | None, topic: str | None) -> tuple[float | None, Frame]:
    """Return (timestamp_s, frame). The timestamp of an image file is None."""
    if not is_video(path):
        if path.is_dir():
            raise BadFrame("a directory. Give one image or video file.")
        if at_s:
            raise BadFrame("not a video. Remove --at.")
        return None, read_image(path)
    start_s = at_s or 0
    check_range("--at", start_s, 0, 1e9)
    with VideoReader(path, topic=topic) as video:
        for timestamp_s, frame in video.read_frames(start_s):
            return timestamp_s, frame
        raise BadFrame(
            f"no frame at or after {start_s:g} s, in a video of {video.duration_s:.2f} s. "
            "Give an earlier --at."
        )


def _build_captions(explanation: Explanation) -> list[tuple[str, str]]:
    """Return (title, subtitle) for the frame, and then for each class's heatmap."""
    time = "" if explanation.timestamp_s is None else f" at {explanation.timestamp_s:.2f} s"
    captions = [(f"Model input{time}", _truncate_caption(explanation.verdict))]
    for rank, attribution in zip(("Best", "Runner-up"), explanation.classes, strict=True):
        name, score, spatial, non_spatial = attribution
        title = f"{rank}: {_truncate_caption(name)}, {format_percent(score)}"
        captions.append((title, f"Regions {spatial:+.2f}; non-spatial {non_spatial:+.2f}"))
    return captions


def _truncate_caption(text: str) -> str:
    text = escape_unprintable(text)
    return text if len(text) <= _MAX_CAPTION_LENGTH else text[: _MAX_CAPTION_LENGTH - 1] + "…"
