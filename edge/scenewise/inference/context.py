"""The intermediate results for one frame, which models with equal preprocessing share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from scenewise.decision.results import ImageFault
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View

if TYPE_CHECKING:  # importing these compiles kernels, which the runtime does on its loader thread
    from scenewise.features.plan import Tensors
    from scenewise.imaging.resize import ResizedImage
    from scenewise.inference.model import Model
    from scenewise.quality.occlusion import Thumbnail


@dataclass(slots=True)
class FrameContext:
    """One view of a frame at one input size, with the tensors computed from it so far."""

    view: View
    image: "ResizedImage"
    image_fault: ImageFault | None
    thumbnail: "Thumbnail"
    tensors: "Tensors"  # the image, and the output of each `FeaturePlan` step that has run

    def copy_with(self, tensors: "Tensors") -> "FrameContext":
        """Return a copy in which `tensors` are added, or replace those with the same keys."""
        merged = self.tensors | tensors
        return FrameContext(self.view, self.image, self.image_fault, self.thumbnail, merged)


def create_contexts(
    frame: Frame, models: "Mapping[str, Model]", views: Mapping[str, View]
) -> dict[str, FrameContext]:
    """Return each model's context by name. Equal views and preprocessing share one object."""
    contexts: dict[str, FrameContext] = {}
    shared: dict[tuple, FrameContext] = {}
    for name, model in models.items():
        key = views[name], model.preprocessing_key
        if not (context := shared.get(key)):
            context = shared[key] = model.create_context(frame, views[name])
        contexts[name] = context
    return contexts


def sort_for_execution(models: "Mapping[str, Model]") -> "dict[str, Model]":
    """Return `models` with the grids first, since their forward pass also serves the others."""
    return dict(sorted(models.items(), key=lambda item: not item[1].grid_shape))
