"""A loaded model, which maps a frame to a prediction.

frame → `create_context` (resize, detect faults) → `predict_context` (features, head, evidence)
"""

import logging
from collections.abc import Callable, Mapping
from copy import copy
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# Its kernel compiles on import. That must happen now, and not at a camera's first frame.
import scenewise.quality.frame_difference  # noqa: F401
from scenewise.backends.execution_provider import Provider, ProviderError
from scenewise.common.config_parser import parse_config
from scenewise.common.model_names import normalize_name
from scenewise.decision.results import Prediction, Result
from scenewise.decision.thresholds import apply_thresholds
from scenewise.errors import ScenewiseError, format_suggestion
from scenewise.features.distance import compute_rms_difference
from scenewise.features.extractor import FeatureExtractor, FeatureSettings
from scenewise.features.networks import NetworkExtractor
from scenewise.features.plan import IMAGE_KEY, FeaturePlan
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from scenewise.inference import self_test
from scenewise.inference.context import FrameContext
from scenewise.inference.evidence import MAX_NOVELTY, Evidence
from scenewise.inference.heads import create_head
from scenewise.model_format.archive import ModelFile, build_corruption_error
from scenewise.quality.low_texture import FeaturelessClasses, compute_appearance_vector
from scenewise.quality.occlusion import PATCH_COUNT, detect_image_fault

log = logging.getLogger(__name__)

# The RMS difference of two thumbnails, in intensity levels, that counts as another scene. The
# feature blocks alone would miss it, since they are invariant to illumination.
THUMBNAIL_SCENE_CHANGE = 32.0


class Model:
    """A stateless scene classifier. Safe to call from several threads at once."""

    def __init__(self, file: ModelFile, provider: Provider | None = None) -> None:
        manifest = file.manifest
        self.file, self.id = file, file.id
        self.classes = tuple(manifest.classes)
        self.thresholds = dict(manifest.thresholds)
        self.view = View(**manifest.view)
        feature_keys = manifest.recipe.keys() & FeatureSettings.__dataclass_fields__.keys()
        feature_table = {key: manifest.recipe[key] for key in feature_keys}
        settings = parse_config(FeatureSettings, feature_table, "its recipe")
        self.preprocessing_key = settings.side, settings.max_aspect, settings.despeckle
        self.has_large_network = bool(settings.blocks.large_network)
        self.extractor = FeatureExtractor(settings, file.graphs, provider)
        self.fitted_parameters = {
            name: block.load_parameters(file) for name, block in self.extractor.blocks.items()
        }
        self.plan = FeaturePlan(self.extractor, self.fitted_parameters, self.id)
        self.head = create_head(file, self.plan)
        self.grid_shape = self.head.grid_shape
        self._featureless = FeaturelessClasses.load(file)
        # The stages are attributes so that `instrument` can wrap them.
        self._resize: Callable = self.extractor.preprocess_frame
        self._detect_fault: Callable = detect_image_fault
        self._run_head: Callable = self.head.run
        evidence = Evidence.load(file)
        self._apply_evidence: Callable | None = evidence.apply if evidence else None

    def classify(self, frame: NDArray[np.uint8], format: str | None = None) -> Result:
        """Return the result for one image: a uint8 array of any size, in `format` or else BGR."""
        return apply_thresholds(self.predict(Frame(frame, format)), self.thresholds)

    def predict(self, frame: Frame, view: View | None = None) -> Prediction:
        """Return the prediction for `view` of `frame`. The default is the model's own view."""
        return self.predict_context(self.create_context(frame, view or self.view))

    def create_context(self, frame: Frame, view: View) -> FrameContext:
        """Return `view` of `frame`, resized to the input size and checked for image faults."""
        image = self._resize(frame, view)
        fault, thumbnail = self._detect_fault(image)
        if frame.is_corrupted:
            fault = "damaged"
        return FrameContext(view, image, fault, thumbnail, {IMAGE_KEY: image})

    def predict_context(self, context: FrameContext) -> Prediction:
        """Return the prediction for a context, computing only the tensors that it lacks."""
        inputs = self.compute_head_inputs(context)
        prediction = self.head.decode(self._run_head(inputs), context)
        if self._apply_evidence and prediction.novelty < MAX_NOVELTY:
            features = np.concatenate(inputs[: len(self.plan.feature_keys)])
            self._apply_evidence(prediction, features, context.image)
        self._featureless.clear_false_cover(
            prediction, lambda: compute_appearance_vector(context.image, context.thumbnail)
        )
        return prediction

    def compute_head_inputs(self, context: FrameContext) -> list[NDArray]:
        """Run the feature plan on `context`, and return the inputs of `head.run`."""
        self.plan.run(context.tensors)
        return self.head.select_inputs(context.tensors)

    def can_label(self, context: FrameContext) -> bool:
        """Return whether the frame has no fault, or one that a featureless class could explain."""
        fault = context.image_fault
        return not fault or (fault == "covered" and bool(self._featureless.appearances))

    def measure_change(self, before: FrameContext, after: FrameContext) -> float:
        """Return the largest change in the thumbnail or in a fast block. 1 means another scene.

        The plan's fast steps must have run on both contexts.
        """
        difference = compute_rms_difference(before.thumbnail, after.thumbnail, PATCH_COUNT)
        change = difference / THUMBNAIL_SCENE_CHANGE
        for block, key in self.plan.fast_blocks:
            change = max(change, block.measure_change(before.tensors[key], after.tensors[key]))
        return change

    def instrument(self, wrap: Callable[[str, Callable], Callable]) -> "Model":
        """Return a copy in which each stage's function is replaced by `wrap(stage, function)`."""
        model = copy(self)
        model._resize = wrap("shrink", self._resize)
        model._detect_fault = wrap("blindness", self._detect_fault)
        model._run_head = wrap("classifier", self._run_head)
        model._apply_evidence = self._apply_evidence and wrap("evidence", self._apply_evidence)
        model.plan = FeaturePlan(self.extractor, self.fitted_parameters, self.id)
        for steps in (model.plan.fast_steps, model.plan.network_steps):
            steps[:] = [step._replace(function=wrap(step.stage, step.function)) for step in steps]
        return model

    def compute_self_test_vector(
        self, pixels: NDArray[np.uint8], jitters: Mapping[str, NDArray | float] | None = None
    ) -> NDArray[np.float32]:
        """Return the head's inputs and outputs for the whole BGR image `pixels`, as one vector.

        `jitters` maps a kind of quantization to the intensity that is added to the input of a
        network of that kind. The trainer uses it to measure rounding noise.
        """
        context = self.create_context(Frame(pixels), View())
        extractors = self.extractor.descriptor_extractors
        for key, extractor in zip(self.plan.descriptor_keys, extractors, strict=True):
            if jitters and isinstance(extractor, NetworkExtractor) and extractor.quantization:
                image = context.image + np.float32(jitters[extractor.quantization])
                context.tensors[key] = extractor(image.clip(0, 255))
        inputs = self.compute_head_inputs(context)
        return np.concatenate([*inputs, self.head.run(inputs)])

    def run_self_test(self) -> float | None:
        """Return None if this machine reproduces the trainer's outputs, or else the difference."""
        arrays, extractor = self.file.arrays, self.extractor
        inputs = self.compute_head_inputs(self.create_context(Frame(arrays["probe"]), View()))
        producers = [*extractor.extractor_by_block.values(), *extractor.descriptor_extractors]
        return self_test.find_mismatch(inputs, producers[: len(inputs)], self.head.run, arrays)


def load_model(path: str | Path, provider: str | Provider | None = None) -> Model:
    """Return the model in the file at `path`, once it has passed its self-test on `provider`."""
    file = ModelFile.read(path)
    provider = provider if isinstance(provider, Provider) else Provider.parse(provider)
    try:
        model = Model(file, provider)
        mismatch = model.run_self_test()
    except ProviderError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        raise build_corruption_error(path, error) from None
    if mismatch is not None and provider and Model(file).run_self_test() is None:
        raise ProviderError(
            f"{path} fails its self-test on the provider {provider.name} by {mismatch:.3g}, and "
            "passes it on the CPU. Set the provider to a higher precision, or leave it out."
        )
    if mismatch is not None:
        raise ScenewiseError(
            f"{path} fails its self-test: outputs here differ from the trainer's by "
            f"{mismatch:.3g}. Install the versions that `scenewise inspect` lists, or retrain."
        )
    if provider and not model.plan.network_steps:
        log.warning(
            "%s has no network, so the provider %s has nothing to run.", path, provider.name
        )
    return model


def override_thresholds(
    thresholds: Mapping[str, float], overrides: Mapping[str, float]
) -> dict[str, float]:
    """Return `thresholds` with a user's `overrides`, after validating their names and values."""
    merged = dict(thresholds)
    for raw_name, value in overrides.items():
        name = normalize_name(raw_name)
        if name not in thresholds:
            raise ScenewiseError(
                f"No class {name!r} to set a threshold for. {format_suggestion(name, thresholds)}"
            )
        if not 0 <= value <= 1:
            raise ScenewiseError(f"The threshold of {name!r} is {value}. Give one from 0 to 1.")
        merged[name] = value
    return merged
