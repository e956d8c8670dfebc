"""The runtime's camera manager on a simulated clock, with a mock model and a mock worker."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from scenewise.decision.results import Prediction
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from scenewise.quality.occlusion import THUMBNAIL_LENGTH
from scenewise.runtime.camera_manager import CameraManager
from scenewise.runtime.config import load_config
from scenewise.transport.frame_message import FrameMessage

_RNG = np.random.default_rng(0)


@dataclass
class PixelModel:
    """A mock model that reads the class index from the first pixel, and records its views."""

    classes: tuple = ("sea", "land")
    id: str = "first"
    view: View = field(default_factory=View)
    views: list = field(default_factory=list)  # one for each prediction
    grid_shape = None
    has_large_network = False

    @property
    def thresholds(self):
        return dict.fromkeys(self.classes, 0.7)

    @property
    def preprocessing_key(self):
        return id(self)

    def create_context(self, frame, view):
        return SimpleNamespace(frame=frame, view=view, thumbnail=self.create_thumbnail(frame))

    def predict_context(self, context):
        self.views.append(context.view)
        best = self.classes[context.frame.pixels[0, 0, 0]]
        scores = {name: float(name == best) for name in self.classes}
        return Prediction(scores, 0.1, None)

    def create_thumbnail(self, frame):
        """Random, so that the view never counts as frozen."""
        return _RNG.uniform(0, 255, THUMBNAIL_LENGTH).astype(np.float32)


class RuntimeSimulator:
    def __init__(self, model=None, delay_s=0, **settings):
        """`model` may be a dict of models. This object is the worker, and a job takes `delay_s`."""
        self.now_ns, self.delay_s, self.job_count, self._job = 10**12, delay_s, 0, None
        self.model = model or PixelModel()
        models = model if isinstance(model, Mapping) else {"": self.model}
        config = load_config(models=dict.fromkeys(models, "unused"), **settings)
        self.manager = CameraManager(models, config, self, lambda: self.now_ns)

    def submit(self, function):
        assert not self._job
        self.job_count += 1
        self._job = function, Future(), self.now_ns + self.delay_s * 1e9
        return self._job[1]

    def step(self, *frames):
        if self._job and self.now_ns >= self._job[2]:
            (function, future, _), self._job = self._job, None
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
        by_camera = {frames[0].camera: frames} if frames else {}
        return [publication.message for publication in self.manager.step(by_camera)]

    def advance_clock(self, seconds):
        """Return the messages that are due after `seconds` without a frame."""
        self.now_ns += round(seconds * 1e9)
        return self.step()

    def create_frame(self, camera="front", image=0, **fields):
        """Return a frame message. An integer image is a class index for PixelModel."""
        if isinstance(image, int):
            image = Frame(np.full((2, 2), image, np.uint8))
        return FrameMessage(camera, image, arrived_ns=self.now_ns, **fields)

    def classify(self, *frames):
        """Return the message about one of `frames`, or None. The default is one new frame."""
        return next(
            (message for message in self.step(*frames or [self.create_frame()]) if message.best),
            None,
        )

    def run_steady_scene(self, camera="front", image=0):
        """Send 20 frames at 30 fps, and return the last message."""
        for _ in range(20):
            self.advance_clock(1 / 30)
            message = self.classify(self.create_frame(camera, image))
        return message
