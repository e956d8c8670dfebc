"""Extracts a whole dataset across the ranks, and reads its descriptors back row by row."""

import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from scenewise.features.extractor import Descriptors, FeatureExtractor
from scenewise.imaging.view import View
from scenewise_trainer.datasets.masks import MaskReader
from scenewise_trainer.datasets.samples import SampleTable
from scenewise_trainer.datasets.work_items import WorkItem, close_videos, select_rank_items
from scenewise_trainer.extraction.cache import DescriptorCache
from scenewise_trainer.extraction.extractor import GridItemExtractor, ItemExtractor, ItemRecords
from scenewise_trainer.mpi.cluster import Cluster
from scenewise_trainer.recipe import Recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DescriptorDataset:
    """The table of all samples, and the cached descriptors of this rank's samples."""

    recipe: Recipe
    extractor: FeatureExtractor
    work_items: list[WorkItem]  # only those that produced samples
    samples: SampleTable
    read_errors: dict[Path, str]  # the first error of each file
    blank_descriptors: Descriptors  # of a black image, for their shapes
    storage_dtype: np.dtype
    records: list[tuple[range, ItemRecords]]  # of each local item, with its sample indices

    def iter_rows(
        self, include_augmented: bool = False, selection: NDArray | None = None
    ) -> Iterator[tuple[int, int, Descriptors]]:
        """Yield (sample_index, variant_index, float32 descriptors) for this rank's selected rows.

        Variant 0 is the original frame. The augmented samples follow, then the synthetic negatives.

        `selection` is a boolean mask, by default of all samples. With shape (sample_count,), it
        selects variant 0 and, if `include_augmented`, the augmented samples. With shape
        (sample_count, variant_count), it selects single rows, which may include the negatives.
        """
        if selection is None:
            selection = np.ones(len(self.samples), bool)
        if selection.ndim == 1:
            variant_count = 1 + include_augmented * self.recipe.augment.copies
            selection = selection[:, None].repeat(variant_count, axis=1)
        for sample_indices, records in self.records:
            if not selection[sample_indices].any():
                continue
            rows = list(product(range(selection.shape[1]), sample_indices))
            tables = self._read_tables(records, len(rows))
            for row_index, (variant_index, sample_index) in enumerate(rows):
                if selection[sample_index, variant_index]:
                    descriptors = {  # a table that has only variant 0 repeats for the others
                        key: table[row_index % len(table)].astype(np.float32, copy=False)
                        for key, table in tables.items()
                    }
                    yield sample_index, variant_index, descriptors

    def _read_tables(self, records: ItemRecords, max_row_count: int) -> Descriptors:
        """Return the first `max_row_count` rows of each record, shape (row_count, ...)."""
        tables = {}
        for key, blank in self.blank_descriptors.items():
            byte_count = max_row_count * blank.size * self.storage_dtype.itemsize
            data = records[key].read(min(byte_count, records[key].length))
            tables[key] = np.frombuffer(data, self.storage_dtype).reshape(-1, *blank.shape)
        return tables


@dataclass(frozen=True)
class ExtractionContext:
    """The settings and resources that all extractions of one job share."""

    view: View
    seed: int
    cache: DescriptorCache
    cluster: Cluster
    mask_reader: MaskReader | None = None  # for a grid model

    def extract_dataset(
        self,
        recipe: Recipe,
        extractor: FeatureExtractor,
        classes: tuple[str, ...],
        work_items: list[WorkItem],
    ) -> DescriptorDataset:
        """Extract this rank's share of `work_items`, and gather the sample table on every rank."""
        arguments = recipe, extractor, self.view, self.seed, self.cache
        item_extractor = ItemExtractor(*arguments)
        if self.mask_reader:
            item_extractor = GridItemExtractor(*arguments, self.mask_reader)
        results: dict[int, tuple[NDArray, str]] = {}  # each item's metadata and read error
        records: dict[int, ItemRecords] = {}
        is_quiet = bool(self.cluster.rank) or not log.isEnabledFor(logging.INFO)
        interval_s = 0.5 if sys.stderr.isatty() else 5  # a cluster's log file keeps every update
        indices = select_rank_items(work_items, self.cluster)
        progress = tqdm(indices, "Extracting descriptors", mininterval=interval_s, disable=is_quiet)
        for index in progress:
            rows, read_error, records[index] = item_extractor.extract(work_items[index])
            results[index] = rows, read_error
        close_videos()

        for rank_results in self.cluster.allgather(results):
            results |= rank_results
        metadata, read_errors = [], dict[Path, str]()
        for index, (rows, read_error) in sorted(results.items()):
            metadata.append(rows)
            if read_error:
                read_errors.setdefault(work_items[index].entry.path, read_error)
        offsets = np.cumsum([0, *map(len, metadata)])
        return DescriptorDataset(
            recipe=recipe,
            extractor=extractor,
            work_items=[item for item, rows in zip(work_items, metadata, strict=True) if len(rows)],
            samples=SampleTable.from_work_items(classes, work_items, metadata),
            read_errors=read_errors,
            blank_descriptors=item_extractor.compute_blank_descriptors(),
            storage_dtype=item_extractor.storage_dtype,
            records=[(range(*offsets[index : index + 2]), records[index]) for index in records],
        )
