"""`classify --annotate`: draws the results on the frames, and encodes them as an MP4 video."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.container import OutputContainer
from numpy.typing import NDArray

from scenewise.batch.classification import LabelledFrame
from scenewise.batch.grid_overlay import Color, build_palette, draw_grid, draw_legend
from scenewise.common.atomic_write import check_writable, open_atomic
from scenewise.common.sanitization import escape_unprintable
from scenewise.errors import BadFrame, ScenewiseError
from scenewise.imaging.color_conversion import ROTATE_CODES, convert_to_bgr
from scenewise.imaging.resize import crop_to_aspect
from scenewise.imaging.view import FULL_REGION, Region, View
from scenewise.media.video.container import VideoContainer
from scenewise.transport.label_message import LabelMessage

_METADATA_COMMENT = "Annotated by scenewise"
_STATUS_COLORS = {"ok": (90, 220, 90), "unknown": (0, 190, 255), "blind": (90, 90, 255)}  # BGR
_LONG_SIDE_RANGE = (640, 1920)  # pixels: enough for the text, and within players' limits
_TIME_BASE = Fraction(1, 60_000)  # seconds; MPEG-4 allows no finer unit
_MAX_GAP_S = 3600  # a recorder's clock may jump by years, which an MP4 cannot represent
_QUANTIZER = 3  # from 1 to 31; lower is sharper


@contextmanager
def open_annotated_video(
    path: Path, view: View, max_aspect: float
) -> Iterator[Callable[[LabelledFrame], None]]:
    """Yield a function that appends a frame. The video appears at `path` only on success.

    `view` and `max_aspect` are the model's. Frames are rotated, and the model's crop is outlined.
    """
    if path.suffix.lower() != ".mp4":
        raise ScenewiseError(f"Cannot write the annotated video {path}. Use the extension .mp4.")
    # Refuse an existing file early: `--annotate *.mp4` names a recording. A video that we
    # annotated may equal the new one, so `open_atomic` decides about it at the end.
    if not _is_annotated_video(path):
        check_writable(path)
    with open_atomic(path) as file, av.open(file, "w", "mp4") as container:
        container.metadata["comment"] = _METADATA_COMMENT
        annotator = _VideoAnnotator(container, view, max_aspect)
        yield annotator.write_frame
        annotator.flush()


def _is_annotated_video(path: Path) -> bool:
    with suppress(BadFrame), VideoContainer(path) as video:
        return video.input.metadata.get("comment") == _METADATA_COMMENT
    return False


class _VideoAnnotator:
    """Concatenates the input files, each with its own timing, at the size of the first frame."""

    def __init__(self, container: OutputContainer, view: View, max_aspect: float) -> None:
        self._container, self._view, self._max_aspect = container, view, max_aspect
        self._stream: av.VideoStream | None = None
        self._previous: LabelledFrame | None = None
        self._file_offset_s = 0.0  # where the current input file starts in the output
        self._pts = -1

    def write_frame(self, labelled: LabelledFrame) -> None:
        """Annotate and encode one frame."""
        image = convert_to_bgr(labelled.frame)
        if self._view.rotate:
            image = cv2.rotate(image, ROTATE_CODES[self._view.rotate])
        stream = self._stream = self._stream or self._add_stream(image, labelled.fps)
        canvas = np.zeros((stream.codec_context.height, stream.codec_context.width, 3), np.uint8)
        self._draw_frame(canvas, image, labelled.message)
        yuv_planes: Any = cv2.cvtColor(canvas, cv2.COLOR_BGR2YUV_I420)
        frame = av.VideoFrame.from_ndarray(yuv_planes, "yuv420p")
        frame.pts, frame.time_base = self._advance_pts(labelled), _TIME_BASE
        for packet in stream.encode(frame):
            # The muxer uses only the last packet's duration.
            packet.duration = max(1, round(1 / labelled.fps / _TIME_BASE))
            self._container.mux(packet)

    def flush(self) -> None:
        """Write the packets that the encoder still buffers."""
        if self._stream:
            self._container.mux(self._stream.encode(None))

    def _advance_pts(self, labelled: LabelledFrame) -> int:
        """Return the frame's strictly increasing presentation timestamp, in `_TIME_BASE` units.

        A gap longer than `_MAX_GAP_S` is shortened to one frame period.
        """
        previous, self._previous = self._previous, labelled
        if previous and labelled.is_first_in_file:
            self._file_offset_s += (previous.timestamp_s or 0) + 1 / previous.fps
        timestamp_s = labelled.timestamp_s or 0
        gap_s = self._file_offset_s + timestamp_s - float(self._pts * _TIME_BASE)
        if gap_s > _MAX_GAP_S:
            self._file_offset_s -= gap_s - 1 / labelled.fps
        self._pts = max(self._pts + 1, round((self._file_offset_s + timestamp_s) / _TIME_BASE))
        return self._pts

    def _add_stream(self, image: NDArray[np.uint8], fps: float) -> av.VideoStream:
        """Add a video stream with the aspect ratio of `image`, and even width and height."""
        height, width = image.shape[:2]
        # FFmpeg's built-in encoder, because x264 would take longer than the inference.
        stream = self._container.add_stream("mpeg4", Fraction(fps).limit_denominator(1001) or 1)
        scale = np.clip(max(width, height), *_LONG_SIDE_RANGE) / max(width, height)
        codec = stream.codec_context
        codec.width, codec.height = (max(16, round(n * scale / 2) * 2) for n in (width, height))
        stream.time_base = codec.time_base = _TIME_BASE
        codec.qmin = codec.qmax = _QUANTIZER
        return stream

    def _draw_frame(self, canvas: NDArray, image: NDArray, message: LabelMessage) -> None:
        """Fit `image` into the top left of `canvas`, then draw the grid, crop and caption.

        Both are uint8 BGR arrays with shape (height, width, 3).
        """
        height, width = image.shape[:2]
        crop = crop_to_aspect(self._view.region, width, height, self._max_aspect)
        scale = min(canvas.shape[1] / width, canvas.shape[0] / height)
        width, height = max(1, round(width * scale)), max(1, round(height * scale))
        canvas[:height, :width] = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
        color = _STATUS_COLORS[message.status]
        grids = (result.grid for result in message.get_model_results().values())
        if grid := next(filter(None, grids), None):
            (left, top), (right, bottom) = _compute_corners(grid["region"], width, height)
            palette = build_palette(list(grid["cover"]))
            draw_grid(canvas[top : bottom + 1, left : right + 1], grid["label"], palette)
            draw_legend(canvas, palette)
        if crop != FULL_REGION:
            cv2.rectangle(canvas, *_compute_corners(crop, width, height), color, 2)
        _draw_caption(canvas, escape_unprintable(message.format_summary()), color)


def _compute_corners(region: Region, width: int, height: int) -> tuple[list[int], list[int]]:
    """Return the [x, y] pixel coordinates of the region's top-left and bottom-right corners."""
    top_left, bottom_right = (np.reshape(region, (2, 2)) * (width - 1, height - 1)).astype(int)
    return top_left.tolist(), bottom_right.tolist()


def _draw_caption(canvas: NDArray[np.uint8], text: str, color: Color) -> None:
    """Draw `text` on a darkened bar along the top of `canvas`, scaled down to fit if it is long."""
    font, bar_height = cv2.FONT_HERSHEY_SIMPLEX, canvas.shape[1] // 20
    text_width = cv2.getTextSize(text, font, 1, 2)[0][0]
    scale = min(bar_height / 45, (canvas.shape[1] - bar_height) / text_width)
    canvas[:bar_height] //= 4
    origin = (bar_height // 3, bar_height * 3 // 4)
    cv2.putText(canvas, text, origin, font, scale, color, max(1, round(scale * 2)), cv2.LINE_AA)
