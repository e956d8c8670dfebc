"""The types of a model's output for one frame, before and after thresholds.

Statuses and reasons are literal types rather than enums, so that users receive plain strings.
Subscribers import this module, so it must not import Numba at run time.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from scenewise.decision.grid import CellScores, Grid

Status = Literal["ok", "unknown", "blind", "no_signal"]
ImageFault = Literal["black", "white", "covered", "damaged"]
Reason = Literal["uncertain", "unfamiliar", "pending", "frozen", ImageFault]


@dataclass(slots=True)
class Prediction:
    """A model's output for one frame, before thresholds and temporal filtering."""

    scores: dict[str, float]  # by class; for a grid, each class's fraction of the cells
    novelty: float  # above 1, the frame is out-of-distribution
    image_fault: ImageFault | None
    cells: "CellScores | None" = None  # only from a grid model
    is_pending: bool = False  # the backbone has not run on this scene yet, so the scores are stale

    @property
    def best(self) -> str:
        """The class with the highest score."""
        return max(self.scores, key=self.scores.__getitem__)


@dataclass(slots=True)
class Result:
    """The decision for one frame. `label` and `confidence` are None unless `status` is `ok`."""

    status: Status
    reason: Reason | None
    label: str | None
    confidence: float | None
    best: str
    scores: dict[str, float]
    novelty: float
    grid: "Grid | None" = None  # only from a grid model


Results = dict[str, Result]  # by model name
