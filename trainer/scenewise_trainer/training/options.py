"""The options of a training run, and their validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from scenewise.backends.execution_provider import Provider
from scenewise.common.config_parser import check_range
from scenewise.errors import ScenewiseError
from scenewise.imaging.view import Region
from scenewise_trainer.datasets.work_items import DEFAULT_VIDEO_RATE
from scenewise_trainer.extraction.cache import DEFAULT_CAPACITY_GB
from scenewise_trainer.fitting.thresholds import DEFAULT_PRECISION
from scenewise_trainer.grid.setup import MAX_CELLS_PER_SIDE
from scenewise_trainer.recipe import Recipe, load_recipe


@dataclass(frozen=True)
class TrainingOptions:
    """One field for each flag of `scenewise train`. Invalid values raise ScenewiseError."""

    seed: int = 0
    method: str = "hybrid"  # a built-in recipe's name, or a TOML file's path
    copies: int | None = None  # augmented samples per image; by default the recipe's
    any_heading: bool = False
    rotate: int | None = None  # in degrees clockwise; by default as `resolve_view` infers it
    region: Region | None = None
    video_rate: float = DEFAULT_VIDEO_RATE  # frames sampled per second of video
    cache_gb: float = DEFAULT_CAPACITY_GB
    topic: str | None = None  # for the ROS recordings whose topic the dataset does not name
    precision: float = DEFAULT_PRECISION
    thresholds: Mapping[str, float] = field(default_factory=dict)  # in place of the fitted ones
    featureless: Sequence[str] = ()  # classes that can look like a covered lens
    unlabelled: Sequence[Path] = ()
    provider: Provider | None = None  # for the networks, or with `unlabelled` for the teacher's
    legend: Path | None = None  # selects a grid model
    grid_shape: tuple[int, int] | None = None  # rows and columns

    def __post_init__(self) -> None:
        check_range("--precision", self.precision, 0.5, 0.999)
        check_range("--seed", self.seed, 0, 2**63)
        check_range("--video-rate", self.video_rate, 0.001, 1000)
        check_range("--cache-gb", self.cache_gb, 0, 1e6)
        if self.legend and self.unlabelled:
            raise ScenewiseError("A grid model learns from masks alone. Leave out --unlabelled.")
        if self.grid_shape and not self.legend:
            raise ScenewiseError("--grid is for masks, which need a legend. Add --legend FILE.csv.")
        if self.grid_shape:
            check_range("--grid's columns", self.grid_shape[1], 1, MAX_CELLS_PER_SIDE)
            check_range("--grid's rows", self.grid_shape[0], 1, MAX_CELLS_PER_SIDE)

    def load_recipe(self) -> Recipe:
        """Return the recipe of `method`, with `copies` and `any_heading` applied."""
        augment = {} if self.copies is None else {"copies": self.copies}
        augment |= {"any_heading": True} if self.any_heading else {}
        return load_recipe(self.method, {"augment": augment})
