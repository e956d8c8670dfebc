"""The feature blocks that a recipe can name. Each block's fields are its recipe keys.

A block works in two stages. Its descriptor extractor maps an image to a descriptor, and uses no
fitted parameters, so training can cache the result. `compute_features` then maps the descriptor to
features, with the parameters that training fitted.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.execution_provider import Provider
from scenewise.common.config_parser import check_range
from scenewise.errors import ScenewiseError
from scenewise.features import causality, filter_bank, hsi
from scenewise.features.dictionary import TextureDictionary, project_cells
from scenewise.features.distance import compute_rms_difference
from scenewise.features.networks import FeatureMapLayout, SerializedGraphs, load_network
from scenewise.features.pooling import pool_cells
from scenewise.imaging.resize import ResizedImage
from scenewise.model_format.archive import ModelFile

MAX_LAG = 8
MAX_TEXTURES = 32
MAX_TILES = 64  # along each axis
# The features of nearly any two scenes differ by this RMS distance; see benchmarks/keyframes.py.
_ENERGY_SCENE_DISTANCE, _CAUSALITY_SCENE_DISTANCE = 0.11, 0.125

# An extractor is a frozen dataclass, and serves as the key of its descriptor: extractors that
# compare equal return equal descriptors.
DescriptorExtractor = Callable[[ResizedImage], NDArray[np.float32]]


def _check_distinct(key: str, values: tuple) -> None:
    if not values or len(set(values)) < len(values):
        raise ScenewiseError(f"`{key}` is {list(values)}. List at least one, with no duplicates.")


@dataclass(frozen=True)
class Block:
    """The base class of the feature blocks."""

    weight: float = 1.0  # scales the standardized features, so a lower weight means more shrinkage

    def __post_init__(self) -> None:
        check_range("weight", self.weight, 0.001, 1000)

    def create_extractor(self, graphs: SerializedGraphs) -> DescriptorExtractor:
        """Return the block's descriptor extractor. `graphs` are the model's ONNX graphs."""
        raise NotImplementedError

    def validate_input_size(self, input_size: int) -> None:
        """Raise ScenewiseError if the block cannot process images of `input_size` pixels square."""

    def load_parameters(self, file: ModelFile) -> Any:
        """Return the block's fitted parameters from a model file, or None if it has none."""

    def compute_features(self, descriptor: NDArray, parameters: Any) -> NDArray[np.float32]:
        """Return the feature vector for a descriptor, given the block's fitted `parameters`."""
        return descriptor

    def measure_change(self, before: NDArray, after: NDArray) -> float:
        """Return the distance between two frames' features, scaled so that a new scene gives 1.

        A block that has no such measure returns 0.
        """
        return 0.0


@dataclass(frozen=True)
class _FilterBankBlock(Block):
    """A block whose descriptor is the filter bank's cell maps."""

    half_size: bool = False  # run the filter bank at half the resolution

    def create_extractor(self, graphs: SerializedGraphs) -> DescriptorExtractor:
        return filter_bank.FilterBankExtractor(self.half_size)

    def get_grid_shape(self, input_size: int) -> tuple[int, int]:
        """Return the numbers of rows and columns of cells. Raise if `input_size` is unsuitable."""
        cell_size = filter_bank.CELL_SIZE << self.half_size
        if input_size % cell_size or input_size < 4 * cell_size:
            alternative = " Or set `half_size` to false." if self.half_size else ""
            raise ScenewiseError(
                f"`side` is {input_size}, but the filter bank needs a multiple of {cell_size}, "
                f"from {4 * cell_size} up.{alternative}"
            )
        return input_size // cell_size, input_size // cell_size


@dataclass(frozen=True)
class Energies(_FilterBankBlock):
    """The filter bank's channels, averaged over horizontal bands."""

    bands: int = 4
    layout: bool = False  # add statistics of how each channel varies over the image

    def validate_input_size(self, input_size: int) -> None:
        check_range("bands", self.bands, 1, self.get_grid_shape(input_size)[0])

    def compute_features(self, descriptor: NDArray, parameters: None) -> NDArray[np.float32]:
        return pool_cells(descriptor, self.bands, self.layout)

    def measure_change(self, before: NDArray, after: NDArray) -> float:
        # Only the band means, because every passing object changes the layout statistics.
        mean_count = self.bands * filter_bank.CHANNEL_COUNT
        return compute_rms_difference(before, after, mean_count) / _ENERGY_SCENE_DISTANCE


@dataclass(frozen=True)
class Causality(_FilterBankBlock):
    """Granger causality between the dictionary's textures, along snake scans of the cells."""

    dictionary: Literal["learned", "hsi"] = "learned"
    textures: int = 12  # of a learned dictionary
    windows: hsi.HsiWindows = field(default_factory=hsi.HsiWindows)
    ranges: hsi.HsiRanges = field(default_factory=hsi.PAPER_HSI_RANGES.copy)
    scans: tuple[Literal["columns", "rows"], ...] = ("columns", "rows")
    lag: int | Literal["auto"] = 1
    shifts: int = 4  # the number of shifted copies of each series; the scenery paper's M
    step: int = 37  # the shift from one copy to the next, in cells; the paper's d
    covariance: bool = True
    link_weight: float = 1.0  # of the causal links, relative to the covariance features

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("textures", self.textures, 2, MAX_TEXTURES)
        hsi.validate_ranges(self.ranges, MAX_TEXTURES)
        _check_distinct("scans", self.scans)
        check_range("shifts", self.shifts, 1, 1000)
        check_range("step", self.step, 1, 100_000)
        check_range("link_weight", self.link_weight, 0.001, 1000)
        if self.lag != "auto":
            check_range("lag", self.lag, 1, MAX_LAG)

    @property
    def is_learned(self) -> bool:
        return self.dictionary == "learned"

    @property
    def texture_count(self) -> int:
        return self.textures if self.is_learned else len(self.ranges)

    @property
    def link_count(self) -> int:
        """The number of columns of τ: one for each scan and ordered pair of textures."""
        return len(self.scans) * self.texture_count * (self.texture_count - 1)

    @property
    def variance_floor(self) -> float:
        """Added to a learned series' variance, so that noise in a flat series yields no links."""
        return 0.01 if self.is_learned else 0.0

    def create_extractor(self, graphs: SerializedGraphs) -> DescriptorExtractor:
        return super().create_extractor(graphs) if self.is_learned else self.windows

    def get_max_lag(self, input_size: int) -> int:
        """Return the largest lag that leaves two steps of a scan per regression coefficient."""
        window_grid = self.windows.rows, self.windows.columns
        height, width = self.get_grid_shape(input_size) if self.is_learned else window_grid
        return min(MAX_LAG, height * width // (2 * self.texture_count + 1))

    def validate_input_size(self, input_size: int) -> None:
        if (max_lag := self.get_max_lag(input_size)) < (1 if self.lag == "auto" else self.lag):
            raise ScenewiseError(
                f"`lag` is {self.lag}, but with {self.texture_count} textures the grid has cells "
                f"for a lag of at most {max_lag}. Lower `lag` or `textures`, or raise `side`."
            )
        if not self.is_learned:
            check_range("windows.rows", self.windows.rows, 1, input_size)
            check_range("windows.columns", self.windows.columns, 1, input_size)

    def compute_series(self, cells: NDArray, textures: NDArray) -> NDArray[np.float32]:
        """Return each texture's response in `cells` (channel, row, column), as (texture, cell)."""
        compute_responses = project_cells if self.is_learned else hsi.match_ranges
        return compute_responses(cells, textures)

    def get_scan_orders(self, cells: NDArray) -> NDArray[np.int64]:
        """Return the cell indices in the order of each scan, as (scan, cell)."""
        return causality.build_snake_orders(cells.shape[1], cells.shape[2], self.scans)

    def load_parameters(self, file: ModelFile) -> TextureDictionary:
        if not (entry := file.manifest.causality):
            raise KeyError("causality")  # reported as a corrupted model file
        return TextureDictionary(tuple(entry["textures"]), file.arrays["dictionary"], entry["lag"])

    def compute_features(self, descriptor: NDArray, parameters: TextureDictionary) -> NDArray:
        series = self.compute_series(descriptor, parameters.textures)
        settings = parameters.lag, self.shifts, self.step, self.variance_floor, self.covariance
        return causality.compute_scan_features(series, self.get_scan_orders(descriptor), *settings)

    def measure_change(self, before: NDArray, after: NDArray) -> float:
        return compute_rms_difference(before, after, len(before)) / _CAUSALITY_SCENE_DISTANCE


@dataclass(frozen=True)
class MutualInformation(Block):
    """Each tile's mutual information with the mean tile, as in the leaf paper."""

    tile: int = 5  # pixels
    bins: int = 256
    segment: bool = True  # set the background to zero first

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("tile", self.tile, 2, 64)
        check_range("bins", self.bins, 2, 256)

    def create_extractor(self, graphs: SerializedGraphs) -> DescriptorExtractor:
        from scenewise.features import mutual_information  # deferred: it compiles kernels

        return mutual_information.MutualInformationExtractor(self.tile, self.bins, self.segment)

    def validate_input_size(self, input_size: int) -> None:
        if input_size % self.tile or not 2 <= input_size // self.tile <= MAX_TILES:
            raise ScenewiseError(
                f"`tile` is {self.tile}, but must divide `side` ({input_size}) exactly, "
                f"with a quotient from 2 to {MAX_TILES}."
            )


@dataclass(frozen=True)
class Laws(Block):
    """The mean, deviation and entropy of each Laws mask's energy, as in the butterfly paper."""

    sizes: tuple[Literal[3, 5, 7], ...] = (5,)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_distinct("sizes", self.sizes)

    def create_extractor(self, graphs: SerializedGraphs) -> DescriptorExtractor:
        from scenewise.features.laws import LawsExtractor  # deferred: it compiles kernels

        return LawsExtractor(tuple(map(int, self.sizes)))


@dataclass(frozen=True)
class Network(Block):
    """Inner layers of a pretrained network, each averaged over the image."""

    graph_name: ClassVar[str] = "network"  # in the model file; also the block's name in a recipe
    name: str = "mobilenetv3-small"
    layers: tuple[str, ...] = ()  # if empty, the trainer sets a built-in network's default
    grid_layers: tuple[str, ...] = ()  # whose feature maps a grid reads; by default, `layers`
    file: Path | None = None  # a user's ONNX file, instead of `name`
    mean: tuple[float, float, float] | None = None  # that file's input: (pixel / 255 − mean) / std
    std: tuple[float, float, float] | None = None
    bgr: bool = False
    resize: int | None = None  # the network's input size, if it differs from the recipe's `side`
    maps: FeatureMapLayout | None = None  # set by the trainer, for a grid model

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resize is not None:
            check_range("resize", self.resize, 28, 1024)
        if self.file and not (self.mean and self.std):
            raise ScenewiseError(
                "`file` needs the `mean` and `std` that its input was normalised with. ImageNet's "
                "are mean = [0.485, 0.456, 0.406] and std = [0.229, 0.224, 0.225]."
            )
        if not self.file and (self.mean or self.std or self.bgr):
            raise ScenewiseError(
                "`mean`, `std` and `bgr` apply only to a `file`. Add `file`, or remove them."
            )
        for mean, std in zip(self.mean or (), self.std or (), strict=True):
            if not (0 <= mean <= 1 and 0.001 <= std <= 1):
                raise ScenewiseError(
                    f"a `mean` of {mean} with a `std` of {std} is out of range. `mean` must be "
                    "from 0 to 1, and `std` from 0.001 to 1. Divide 8-bit values by 255."
                )

    def create_extractor(
        self, graphs: SerializedGraphs, provider: Provider | None = None
    ) -> DescriptorExtractor:
        return load_network(graphs, self.graph_name, self.maps, provider)

    def compute_features(self, descriptor: NDArray, parameters: None) -> NDArray[np.float32]:
        return self.maps.extract_means(descriptor) if self.maps else descriptor


@dataclass(frozen=True)
class LargeNetwork(Network):
    """A second network, which is too slow for every frame of a stream and runs on keyframes."""

    graph_name: ClassVar[str] = "large_network"
    name: str = "dinov2-small"


@dataclass(frozen=True)
class Blocks:
    """A recipe's blocks. Their features are concatenated in the order of these fields."""

    causality: Causality | None = None
    energies: Energies | None = None
    mutual_information: MutualInformation | None = None
    laws: Laws | None = None
    network: Network | None = None
    large_network: LargeNetwork | None = None

    @cached_property
    def enabled(self) -> dict[str, Block]:
        """The blocks that the recipe uses, by name."""
        return {name: block for name, block in vars(self).items() if block}

    @property
    def networks(self) -> list[Network]:
        """The enabled blocks that run a neural network."""
        return [block for block in self.enabled.values() if isinstance(block, Network)]
