"""A whole batch job: expand directories, classify, add positions and write the output files."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from os.path import realpath
from pathlib import Path

from scenewise.batch.classification import FailedFile, LabelledFrame, classify_files
from scenewise.batch.csv_writer import open_csv_writer
from scenewise.batch.geojson import open_geojson_writer
from scenewise.errors import ScenewiseError
from scenewise.inference.model_set import ModelSet
from scenewise.media.file_discovery import find_media
from scenewise.pipeline.settings import PipelineSettings


@dataclass(frozen=True)
class BatchOutputs:
    """The files that a job writes. `needs_positions` requests positions even if no file does."""

    csv_path: Path | None = None
    geojson_path: Path | None = None
    video_path: Path | None = None
    needs_positions: bool = False

    def __post_init__(self) -> None:
        paths = [*map(realpath, filter(None, (self.csv_path, self.geojson_path, self.video_path)))]
        if len(set(paths)) < len(paths):
            raise ScenewiseError("--csv, --geojson and --annotate must name different files.")


def run_batch_job(
    models: ModelSet,
    input_paths: Iterable[Path],
    settings: PipelineSettings,
    outputs: BatchOutputs,
    topic: str | None = None,
) -> Generator[LabelledFrame | FailedFile, None, None]:
    """Yield the results of `classify_files` for files and directories, and write `outputs`.

    The output files appear only when the generator is exhausted. Closing it early discards them.
    """
    paths: list[Path] = []
    for path in input_paths:
        if not (media_paths := find_media(path) if path.is_dir() else [path]):
            yield FailedFile(path, "The directory contains no images or videos.")
        paths += media_paths
    with ExitStack() as stack:
        writers = [*map(stack.enter_context, _create_writers(outputs, models, paths, settings))]
        position_reader = None
        if outputs.needs_positions or outputs.csv_path or outputs.geojson_path:
            from scenewise.batch.positions import PositionReader  # Pillow is slow to import

            position_reader = PositionReader()
        has_frames = False
        for result in stack.enter_context(closing(classify_files(models, paths, settings, topic))):
            if isinstance(result, LabelledFrame):
                has_frames = True
                if position_reader:
                    result.position = position_reader.read_position(result.path, result.timestamp_s)
                for write_frame in writers:
                    write_frame(result)
            yield result
        if writers and not has_frames:  # a mistyped input must not empty the previous outputs
            raise ScenewiseError("No frame could be read, so no file was written.")


def _create_writers(
    outputs: BatchOutputs, models: ModelSet, paths: list[Path], settings: PipelineSettings
) -> Iterator[AbstractContextManager[Callable[[LabelledFrame], None]]]:
    """Yield a context manager for each output file. Its value is a function that writes a frame."""
    if outputs.csv_path:
        class_names = [name for model in models.values() for name in model.classes]
        yield open_csv_writer(outputs.csv_path, [*models, *class_names, *map(str, paths)])
    if outputs.geojson_path:
        yield open_geojson_writer(outputs.geojson_path)
    if outputs.video_path:
        from scenewise.batch.annotate import open_annotated_video  # loads FFmpeg

        # The video shows the view of the first grid model, or else of the first model.
        model = min(models.values(), key=lambda model: not model.grid_shape)
        view = model.view.with_overrides(settings.rotate, settings.region)
        yield open_annotated_video(outputs.video_path, view, model.extractor.settings.max_aspect)
