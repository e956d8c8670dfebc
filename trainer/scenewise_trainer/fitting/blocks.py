"""Fit the parameters of feature blocks. A block that has any registers with `fit_block`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

from numpy.typing import NDArray

from scenewise.features.blocks import Block, DescriptorExtractor
from scenewise.model_format.archive import ModelFile
from scenewise_trainer.datasets.folds import SPLIT_COUNT
from scenewise_trainer.fitting.context import FittingContext


@dataclass(frozen=True)
class BlockTrainingData(FittingContext):
    """The context, with access to the descriptors of one block."""

    descriptor_extractor: DescriptorExtractor

    @property
    def blank_descriptor(self) -> NDArray:
        """The block's descriptor of a black image, which shows the shape of its descriptors."""
        return self.dataset.blank_descriptors[self.descriptor_extractor]

    def iter_descriptors(self) -> Iterator[tuple[int, NDArray]]:
        """Yield the index and the block's descriptor of each of this rank's original samples."""
        for sample_index, _, descriptors in self.dataset.iter_rows():
            yield sample_index, descriptors[self.descriptor_extractor]


@dataclass(frozen=True)
class FittedBlock:
    """One feature block, as one split fitted it."""

    parameters: Any  # as `Block.compute_features` takes them and `load_parameters` returns them

    def adjust_features(self, weights: NDArray, is_selected: NDArray) -> None:
        """Change in place the weights of the block's features, or which the classifier reads."""

    def save(self, file: ModelFile) -> None:
        """Add the block's arrays and manifest entry to a model file."""


FittedBlocks = dict[str, FittedBlock]  # by block name, in the order of their features


@singledispatch
def fit_block(block: Block, data: BlockTrainingData) -> Sequence[FittedBlock]:
    """Return `block` as fitted by each split. Every rank calls this, and gets the same result."""
    return [FittedBlock(None)] * SPLIT_COUNT


def fit_blocks(context: FittingContext) -> list[FittedBlocks]:
    """Return each split's fitted blocks."""
    blocks_by_split: list[FittedBlocks] = [{} for _ in range(SPLIT_COUNT)]
    for name, block in context.dataset.extractor.blocks.items():
        extractor = context.dataset.extractor.extractor_by_block[name]
        data = BlockTrainingData(**vars(context), descriptor_extractor=extractor)
        for blocks, fitted_block in zip(blocks_by_split, fit_block(block, data), strict=True):
            blocks[name] = fitted_block
    return blocks_by_split


def get_fitted_parameters(blocks: FittedBlocks) -> dict[str, Any]:
    """Return each block's parameters by its name, with None for a block that has none."""
    return {name: block.parameters for name, block in blocks.items()}
