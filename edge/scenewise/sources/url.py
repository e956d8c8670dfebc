"""Reads network streams with PyAV, and estimates the delay of each frame."""

import time
from collections.abc import Iterator
from threading import Event

import av
from av.container import InputContainer
from av.format import Flags

from scenewise.errors import ScenewiseError
from scenewise.media.video.container import LENIENT_TAGS
from scenewise.media.video.decoder import VideoDecoder
from scenewise.sources import live
from scenewise.sources.mjpeg import MultipartReader
from scenewise.transport.delay import DelayEstimator

_RTSP_OPTIONS = {
    "rtsp_flags": "prefer_tcp",  # a lost UDP packet corrupts every frame until the next keyframe
    "allowed_media_types": "video",
}
_OPTIONS = {"analyzeduration": "500000"}  # µs; frames read while probing the stream become stale
_MIN_IDLE_S = 0.005  # a packet that arrives sooner was already queued
_CATCH_UP_S = 1.0  # the longest time spent skipping queued frames after opening
_MIN_REWIND_NS = 500_000_000  # timestamps that go back further indicate a clock reset
_REMEDY = "Check its URL, its password and the network."


class NetworkStream:
    """A `live.Device` for a URL. Error messages omit the URL, which may contain a password."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._options = _RTSP_OPTIONS if url.startswith("rtsp") else {}  # other protocols warn
        self._is_multipart = False

    def read_frames(self, stop_event: Event) -> live.CapturedFrames:
        """Open the stream and yield its frames. Raise ScenewiseError if it fails or ends."""
        failure = "The stream cannot be opened"
        try:
            if not self._is_multipart:
                with _open_container(self._url, **self._options) as container:
                    self._is_multipart = container.format.name == "mpjpeg"
                    if not self._is_multipart:
                        failure = "The stream stopped"
                        yield from _decode_frames(container, stop_event)
            if self._is_multipart:  # open it as raw bytes, to read the part headers too
                with _open_container(self._url, "data", raw_packet_size="65536") as raw_container:
                    failure = "The stream stopped"
                    multipart = MultipartReader(_time_packets(raw_container.demux()))
                    with _open_container(multipart, "mpjpeg") as container:
                        yield from _decode_frames(container, stop_event, multipart)
        except av.ExitError:
            raise ScenewiseError(f"{failure}: timed out. {_REMEDY}") from None
        except av.FFmpegError as error:
            raise ScenewiseError(f"{failure}: {error.strerror}. {_REMEDY}") from None
        if not stop_event.is_set():
            raise ScenewiseError(f"The stream has ended. {_REMEDY}")


def _open_container(
    file: str | MultipartReader, format: str | None = None, **options: str
) -> InputContainer:
    """Return PyAV's container for `file`, with the timeouts of `live` and FFmpeg's `options`."""
    timeouts_s = live.OPEN_TIMEOUT_S, live.READ_TIMEOUT_S
    options = _OPTIONS | options
    return av.open(file, "r", format, container_options=options, timeout=timeouts_s, **LENIENT_TAGS)


def _decode_frames(
    container: InputContainer, stop_event: Event, multipart: MultipartReader | None = None
) -> live.CapturedFrames:
    """Yield the frames of the first video stream, except those queued when it was opened."""
    if not container.streams.video:
        raise ScenewiseError("The stream contains no video. Check its URL.")
    stream = container.streams.video[0]
    decoder, estimator = VideoDecoder(stream, low_delay=True), _StreamDelayEstimator()
    # For a format with no timestamps, FFmpeg synthesizes them from a guessed frame rate.
    has_timestamps = not Flags(container.format.flags) & Flags.no_timestamps
    # A live server starts from its last keyframe, so the first frames are of unknown age.
    has_caught_up = bool(container.duration)  # a file on a web server is not live
    start_s = time.monotonic()
    for packet, wait_s in _time_packets(container.demux(stream)):
        if stop_event.is_set():
            return
        has_caught_up |= wait_s > _MIN_IDLE_S or time.monotonic() - start_s > _CATCH_UP_S
        part_time_s, idle_s = None, wait_s  # an MJPEG part may have a timestamp header
        if multipart and packet.size:
            part_time_s, idle_s = multipart.pop_timing(packet)
        if idle_s > _MIN_IDLE_S:
            estimator.mark_idle()
        frames = decoder.decode(packet)
        if has_timestamps and not frames and packet.dts is not None:
            # Otherwise a late first frame would define zero delay.
            estimator.estimate_delay_ns(float(packet.dts * packet.time_base))
        for record, frame in frames:
            delay_ns = estimator.estimate_delay_ns(record.time_s if has_timestamps else part_time_s)
            if has_caught_up:
                yield live.CapturedFrame(frame, delay_ns)


def _time_packets(packets: Iterator[av.Packet]) -> Iterator[tuple[av.Packet, float]]:
    """Yield each packet with the seconds spent waiting for it."""
    start_s = time.monotonic()
    for packet in packets:
        yield packet, time.monotonic() - start_s
        start_s = time.monotonic()


class _StreamDelayEstimator:
    """Estimates frame delays from timestamps, or else from when the stream was last idle."""

    def __init__(self) -> None:
        self._estimator = DelayEstimator()
        self._previous_ns: int | None = None
        self.mark_idle()

    def mark_idle(self) -> None:
        """Record that the last packet had to be waited for, so the queue was empty."""
        self._idle_ns = time.monotonic_ns()

    def estimate_delay_ns(self, timestamp_s: float | None) -> int:
        """Return the delay of a frame that has just been decoded, relative to the fastest frame.

        With no timestamp, return an upper bound: the time since the queue was last empty.
        """
        if timestamp_s is None:
            return time.monotonic_ns() - self._idle_ns
        timestamp_ns = round(timestamp_s * 1e9)
        if self._previous_ns is not None and timestamp_ns < self._previous_ns - _MIN_REWIND_NS:
            self._estimator.rewind_sender_clock(self._previous_ns - timestamp_ns)
        self._previous_ns = timestamp_ns
        return self._estimator.estimate_delay_ns(timestamp_ns, time.monotonic_ns())
