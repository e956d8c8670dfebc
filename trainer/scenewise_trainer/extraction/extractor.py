"""Extracts the descriptors of one work item, through the cache.

Each frame has several *variants*. Variant 0 is the frame as inference would see it. The augmented
samples follow, and the synthetic negatives come last.

A work item is cached as several *parts*: one for each descriptor extractor, the frames' metadata,
the read error and, for a grid model, the ground truth. Only missing parts are computed.
"""

import hashlib
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from scenewise.errors import BadFrame
from scenewise.features.blocks import DescriptorExtractor
from scenewise.features.extractor import Descriptors, FeatureExtractor
from scenewise.imaging.frame import Frame
from scenewise.imaging.resize import ResizedImage
from scenewise.imaging.view import View
from scenewise.quality.low_texture import APPEARANCE_LENGTH, compute_appearance_vector
from scenewise.quality.occlusion import detect_image_fault
from scenewise_trainer.augmentation import transforms
from scenewise_trainer.augmentation.negatives import make_negatives
from scenewise_trainer.augmentation.transforms import MaskedImage, generate_augmented_samples
from scenewise_trainer.datasets.masks import MaskReader
from scenewise_trainer.datasets.pixels import compute_fingerprint, resize_to_square_bgr
from scenewise_trainer.datasets.work_items import WorkItem
from scenewise_trainer.extraction.cache import CacheRecord, DescriptorCache
from scenewise_trainer.extraction.cache_key import compute_cache_key
from scenewise_trainer.grouping.covariance_descriptor import SIGNATURE_LENGTH, compute_signature
from scenewise_trainer.recipe import Recipe

FRAME_METADATA_DTYPE = np.dtype(
    [
        ("time_s", "f8"),
        ("fingerprint", "i8"),
        ("image_fault", "U8"),  # empty if there is none
        ("appearance_vector", "f4", APPEARANCE_LENGTH),
        ("signature", "f2", SIGNATURE_LENGTH),
    ]
)
# A grid's cell classes are stored as one more descriptor, under this key in place of an extractor.
GROUND_TRUTH_KEY: Any = "ground_truth"
_Part = DescriptorExtractor | str
ItemRecords = dict[_Part, CacheRecord]  # each record has shape (variant, frame, ...)


class _DecodedItem(NamedTuple):
    serialized_parts: dict[_Part, bytes]  # every part that is not a descriptor
    images: list[tuple[ResizedImage, ...]]  # indexed by variant, then by frame
    augmented_masks: list[NDArray]  # of the last frame's variants, from variant 1


@dataclass
class ItemExtractor:
    """Extracts work items for a classification model."""

    recipe: Recipe
    extractor: FeatureExtractor
    view: View
    seed: int
    cache: DescriptorCache
    storage_dtype: ClassVar[np.dtype] = np.dtype(np.float32)

    def extract(self, item: WorkItem) -> tuple[NDArray, str, ItemRecords]:
        """Return the frames' metadata, why any frames were skipped, and the descriptors of `item`.

        The metadata is an array of FRAME_METADATA_DTYPE, which is empty if no frame is usable.
        """
        keys = self._compute_cache_keys(item)
        records = {part: record for part, key in keys.items() if (record := self.cache.get(key))}
        if missing_parts := [part for part in keys if part not in records]:
            try:
                decoded = self._decode(item)
                for part in missing_parts:
                    records[part] = self.cache.put(keys[part], self._serialize(part, decoded, item))
            except BadFrame as error:
                return np.empty(0, FRAME_METADATA_DTYPE), str(error), {}
        metadata = np.frombuffer(records.pop("metadata").read(), FRAME_METADATA_DTYPE)
        return metadata, records.pop("read_error").read().decode(), records

    def compute_blank_descriptors(self) -> Descriptors:
        """Return the descriptors of a black image, which give the shape of each record's rows."""
        image = np.zeros((3, self.recipe.side, self.recipe.side), np.float32)
        return {extract: extract(image) for extract in self.extractor.descriptor_extractors}

    def _is_augmented(self, part: _Part) -> bool:
        """Return whether `part` is computed for all variants, and not only for variant 0.

        For the large network, variant 0 stands in for the others. They would take ten times as
        long, and the network is already mostly invariant to them.
        """
        return part is not self.extractor.extractor_by_block.get("large_network")

    def _compute_cache_keys(self, item: WorkItem) -> dict[_Part, bytes]:
        """Return the key of each part. It depends on the file's content, but not on its path."""
        recipe, entry = self.recipe, item.entry
        source = (item.content_digest, entry.start_s, entry.end_s, item.sample_rate, self.view)
        inputs = (source, recipe.side, recipe.max_aspect, recipe.despeckle, self.storage_dtype)
        augment = (recipe.augment, self.seed) if recipe.augment.copies else None
        parts: list[_Part] = [*self.extractor.descriptor_extractors, "metadata", "read_error"]
        return {
            part: compute_cache_key(inputs, augment if self._is_augmented(part) else None, part)
            for part in parts
        }

    def _decode(self, item: WorkItem) -> _DecodedItem:
        """Return the frames and metadata of `item`. Raise BadFrame if no frame is usable."""
        return self._decode_frames(item, mask=None)

    def _decode_frames(self, item: WorkItem, mask: NDArray | None) -> _DecodedItem:
        """Decode, augment and resize the frames of `item`. `mask` is augmented with each frame."""
        metadata, images_by_frame, augmented, read_error = [], [], [], ""
        preprocess, view = self.extractor.preprocess_frame, self.view
        try:
            for time_s, frame in item.read_frames():
                image = preprocess(frame, view)
                fault, thumbnail = detect_image_fault(image)
                appearance = compute_appearance_vector(image, thumbnail)
                fingerprint, signature = compute_fingerprint(image), compute_signature(frame, view)
                metadata.append((time_s, fingerprint, fault or "", appearance, signature))
                seeds = [self.seed, int(item.content_digest, 16), round(time_s * 1000)]
                augmented = self._augment(frame, mask, np.random.default_rng(seeds))
                variants = (preprocess(Frame(sample.pixels), View()) for sample in augmented)
                images_by_frame.append([image, *variants])
        except BadFrame as error:
            if not metadata:  # not cached, since a file may be only temporarily unreadable
                raise
            read_error = str(error)
        parts: dict[_Part, bytes] = {"read_error": read_error.encode()}
        parts["metadata"] = np.array(metadata, FRAME_METADATA_DTYPE).tobytes()
        masks = [sample.mask for sample in augmented if sample.mask is not None]
        return _DecodedItem(parts, list(zip(*images_by_frame, strict=True)), masks)

    def _augment(self, frame: Frame, mask: NDArray | None, rng: Generator) -> list[MaskedImage]:
        """Return the augmented samples of `frame`, followed by its synthetic negatives."""
        settings, size = self.recipe.augment, transforms.AUGMENTATION_SIZE
        if not settings.copies:
            return []
        pixels = resize_to_square_bgr(frame, self.view, size, self.recipe.max_aspect)
        if mask is not None:
            mask = cv2.resize(mask, (size, size), interpolation=cv2.INTER_NEAREST_EXACT)
        source = MaskedImage(pixels, mask)
        return [*generate_augmented_samples(source, settings, rng), *make_negatives(source, rng)]

    def _serialize(self, part: _Part, decoded: _DecodedItem, item: WorkItem) -> bytes:
        """Return the bytes to cache for `part`, computing its descriptors if it is an extractor.

        Raise BadFrame unless all descriptors are finite. Only a user's network can produce a NaN,
        which would propagate into every statistic.
        """
        if isinstance(part, str):
            return decoded.serialized_parts[part]
        variants = decoded.images if self._is_augmented(part) else decoded.images[:1]
        with np.errstate(over="ignore"):
            descriptors = np.array([*map(part, chain(*variants))], self.storage_dtype)
        if not np.isfinite(descriptors).all():
            subject = f"a frame soon after {item.entry.start_s:.1f} s" if item.is_video else "it"
            raise BadFrame(
                f"the network gives NaN or infinity for {subject}, or for an augmented sample. "
                "Choose earlier `layers`, or correct the network."
            )
        return descriptors.tobytes()


@dataclass
class GridItemExtractor(ItemExtractor):
    """Extracts work items for a grid model. Each item is one image with a mask."""

    mask_reader: MaskReader
    storage_dtype = np.dtype(np.float16)  # whole feature maps would soon fill the cache

    def compute_blank_descriptors(self) -> Descriptors:
        ground_truth = np.zeros(self.mask_reader.grid_shape, np.float32)
        return {**super().compute_blank_descriptors(), GROUND_TRUTH_KEY: ground_truth}

    def _is_augmented(self, part: _Part) -> bool:
        return True  # augmentation moves the cells, so variant 0 cannot stand in for the others

    def _compute_cache_keys(self, item: WorkItem) -> dict[_Part, bytes]:
        assert item.entry.mask
        keys = super()._compute_cache_keys(item)
        mask_digest = hashlib.sha256(item.entry.mask.read_bytes()).digest()
        keys[GROUND_TRUTH_KEY] = compute_cache_key(keys["metadata"], self.mask_reader, mask_digest)
        return keys

    def _decode(self, item: WorkItem) -> _DecodedItem:
        assert item.entry.mask
        mask = self.mask_reader.apply_view(self.mask_reader.read(item.entry.mask).class_map)
        decoded = self._decode_frames(item, mask)
        cells = [*map(self.mask_reader.compute_cell_classes, [mask, *decoded.augmented_masks])]
        decoded.serialized_parts[GROUND_TRUTH_KEY] = np.array(cells, self.storage_dtype).tobytes()
        return decoded
