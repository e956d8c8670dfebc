"""A recipe's feature blocks and preprocessing, shared by the trainer and the board."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from numpy.typing import NDArray

from scenewise.backends.execution_provider import Provider
from scenewise.common.config_parser import check_range
from scenewise.errors import ScenewiseError
from scenewise.features.blocks import Blocks, DescriptorExtractor, Network
from scenewise.features.filter_bank import MAX_INPUT_SIZE
from scenewise.features.networks import SerializedGraphs
from scenewise.imaging.despeckle import despeckle_frame
from scenewise.imaging.frame import Frame
from scenewise.imaging.resize import BLOCK_SIZE, ResizedImage, resize_frame
from scenewise.imaging.view import View

Descriptors = Mapping[DescriptorExtractor, NDArray]  # of one image
INPUT_SIZES = range(32, MAX_INPUT_SIZE + 1, BLOCK_SIZE)


@dataclass(frozen=True)
class FeatureSettings:
    """The part of a recipe that inference needs."""

    side: int = 128  # the input size, in pixels
    max_aspect: float = 1.0  # wider frames are cropped to this ratio, then resized to a square
    despeckle: bool = False
    blocks: Blocks = field(default_factory=Blocks)

    def __post_init__(self) -> None:
        check_range("side", self.side, INPUT_SIZES[0], INPUT_SIZES[-1])
        check_range("max_aspect", self.max_aspect, 1, 100)
        if self.side not in INPUT_SIZES:
            raise ScenewiseError(f"`side` is {self.side}. Make it a multiple of {BLOCK_SIZE}.")
        if not self.blocks.enabled:
            raise ScenewiseError("`blocks` is empty. Add a table such as [blocks.energies].")
        for name, block in self.blocks.enabled.items():
            try:
                block.validate_input_size(self.side)
            except ScenewiseError as error:
                raise ScenewiseError(f"in [blocks.{name}], {error}") from None


class FeatureExtractor:
    """The enabled blocks with their descriptor extractors. A `FeaturePlan` runs them.

    It holds nothing fitted. Blocks with equal extractors share one, and the networks run on
    `provider`, or on the CPU if that is None.
    """

    def __init__(
        self, settings: FeatureSettings, graphs: SerializedGraphs, provider: Provider | None = None
    ) -> None:
        self.settings, self.blocks = settings, settings.blocks.enabled
        self.extractor_by_block: dict[str, DescriptorExtractor] = {}
        # Equal extractors become one object, since dict lookups compare by identity first.
        unique: dict[DescriptorExtractor, DescriptorExtractor] = {}
        for name, block in self.blocks.items():
            if isinstance(block, Network):
                extractor = block.create_extractor(graphs, provider)
            else:
                extractor = block.create_extractor(graphs)
            self.extractor_by_block[name] = unique.setdefault(extractor, extractor)
        self.descriptor_extractors = list(unique)

    def preprocess_frame(self, frame: Frame, view: View) -> ResizedImage:
        """Return `view` of `frame` as float32 RGB of shape (3, side, side), from 0 to 255."""
        if self.settings.despeckle:
            frame = despeckle_frame(frame)
        return resize_frame(frame, view, self.settings.side, self.settings.max_aspect)
