"""Classifies image and video files in order, overlapping decoding with inference."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from scenewise.batch.prefetch import WORKER_COUNT, map_with_prefetch
from scenewise.batch.subtitles import Position
from scenewise.errors import BadFrame
from scenewise.imaging.frame import Frame
from scenewise.inference.model_set import ModelSet
from scenewise.media.file_discovery import is_video
from scenewise.media.images.reader import read_image
from scenewise.media.recording import VideoReader
from scenewise.media.ros.topics import TopicSelectionError
from scenewise.pipeline.camera_pipeline import CameraPipeline
from scenewise.pipeline.replay import replay_frames
from scenewise.pipeline.settings import PipelineSettings
from scenewise.transport.label_message import LabelMessage

_STILL_IMAGE_FPS = 2.0  # the rate at which an annotated video shows still images


@dataclass
class LabelledFrame:
    """A still image or a video frame, with the models' results in `message`."""

    path: Path
    frame: Frame
    message: LabelMessage
    timestamp_s: float | None = None  # within the video; None for a still image
    fps: float = _STILL_IMAGE_FPS
    position: Position | None = None  # read only if an output needs it

    @property
    def rounded_timestamp_s(self) -> float | None:
        """`timestamp_s` to the microsecond, for text output."""
        return self.timestamp_s and round(self.timestamp_s, 6)

    @property
    def is_first_in_file(self) -> bool:
        """Whether this is a still image or the first frame of a video."""
        return self.timestamp_s is None or not self.message.frame


@dataclass
class FailedFile:
    """An input that could not be read, in whole or in part."""

    path: Path
    cause: str


def classify_files(
    models: ModelSet, paths: Iterable[Path], settings: PipelineSettings, topic: str | None = None
) -> Generator[LabelledFrame | FailedFile, None, None]:
    """Yield a result for each image and each video frame, and a FailedFile for each read error.

    Images are classified independently. A video is replayed as a camera stream, with temporal
    filtering. `topic` selects the camera in a ROS recording.
    """
    model_ids = {name: model.id for name, model in models.items()}

    def classify_image(path: Path) -> LabelledFrame | FailedFile:
        try:
            frame = read_image(path)
        except BadFrame as error:
            return FailedFile(path, str(error))
        results = models.classify_frame(frame, settings.rotate, settings.region)
        return LabelledFrame(path, frame, LabelMessage.from_results(results, model_ids))

    for are_videos, group in groupby(paths, is_video):
        if are_videos:
            settings.log_replay_delay(models.values())
            for path in group:
                yield from _classify_video(CameraPipeline(models, settings), path, topic)
        else:
            yield from map_with_prefetch(classify_image, group, WORKER_COUNT)


def _classify_video(
    pipeline: CameraPipeline, path: Path, topic: str | None
) -> Iterator[LabelledFrame | FailedFile]:
    try:
        with VideoReader(path, topic=topic) as video:
            # Each decoded item is (timestamp_s, frame). One worker leaves cores for the decoder.
            inputs = map_with_prefetch(
                lambda decoded: (decoded[0], pipeline.preprocess_frame(decoded[1]), decoded),
                video.read_frames(),
                worker_count=1,
            )
            replayed = replay_frames(pipeline, inputs)
            for index, ((timestamp_s, frame), decisions) in enumerate(replayed):
                results = decisions[-1].results
                message = LabelMessage.from_results(results, pipeline.model_ids, index)
                yield LabelledFrame(path, frame, message, timestamp_s, video.fps)
    except (BadFrame, TopicSelectionError) as error:
        yield FailedFile(path, str(error))
