"""One pass over unlabelled data, which extracts features from images and sampled video frames."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from scenewise.batch.prefetch import WORKER_COUNT, map_with_prefetch
from scenewise.decision.results import Result
from scenewise.decision.thresholds import apply_thresholds
from scenewise.errors import BadFrame
from scenewise.features.extractor import FeatureExtractor, FeatureSettings
from scenewise.features.plan import FeaturePlan
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from scenewise.inference.model import Model
from scenewise.media.images.reader import read_image
from scenewise.media.recording import VideoReader
from scenewise.quality.occlusion import detect_image_fault
from scenewise_trainer.active_learning.diversity_sampling import Candidate
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.work_items import plan_work_items
from scenewise_trainer.evaluation.leakage import TrainingRecord
from scenewise_trainer.evaluation.stills import StillSample, merge_still_groups
from scenewise_trainer.grouping.covariance_descriptor import compute_signature
from scenewise_trainer.mpi.cluster import Cluster

MIN_SAMPLE_RATE = 1.0  # frames per second; it is raised if the videos give too few candidates
_CANDIDATES_PER_SUGGESTION = 5


Embedding = tuple[list[NDArray], Result | None]  # the `features` and the `result` of a `Candidate`
# Returns None for a frame that is corrupted or has an image fault, since nobody could label it.
Embedder = Callable[[Frame, View], Embedding | None]


def _embed_with_model(model: Model, frame: Frame, view: View) -> Embedding | None:
    """Return the features and the result of `model`, or None if `frame` has an image fault."""
    context = model.create_context(frame, view)
    prediction, keys = model.predict_context(context), model.plan.feature_keys
    # τ varies more between neighboring frames than between locations, so it is a last resort.
    blocks = [name for name in keys if name != "causality"] or keys
    features = [np.nan_to_num(context.tensors[keys[name]], posinf=0, neginf=0) for name in blocks]
    result = apply_thresholds(prediction, model.thresholds)
    return None if prediction.image_fault else (features, result)


def create_embedder(model: Model | None, method: str) -> Embedder:
    """Return an embedder with `model`, or else with the blocks of `method` that need no fitting."""
    if model:
        return lambda frame, view: _embed_with_model(model, frame, view)
    # These imports are slow, and a model needs neither.
    from scenewise_export.backbones.registry import build_network
    from scenewise_trainer.recipe import load_recipe

    recipe = load_recipe(method)
    blocks = replace(recipe.blocks, causality=None)
    graphs: dict[str, bytes] = {}
    for block in blocks.networks:
        graphs |= build_network(block, recipe.side).graphs
    settings = FeatureSettings(recipe.side, 100, recipe.despeckle, blocks)  # max_aspect: no crop
    extractor = FeatureExtractor(settings, graphs)
    plan = FeaturePlan(extractor, {})

    def embed(frame: Frame, view: View) -> Embedding | None:
        image = extractor.preprocess_frame(frame, view)
        if frame.is_corrupted or detect_image_fault(image)[0]:
            return None
        descriptors = plan.extract_descriptors(image)
        return [plan.compute_block(name, descriptors) for name in extractor.blocks], None

    return embed


class CandidateScanner:
    """Reads `entries` once, with enough video frames to choose `suggestion_count` from."""

    def __init__(
        self, entries: list[DatasetEntry], suggestion_count: int, embed: Embedder, view: View
    ) -> None:
        items, self.read_errors = plan_work_items(entries, MIN_SAMPLE_RATE, Cluster())
        self.file_digests = {item.entry.path: item.file_digest for item in items}
        self.frame_count = self.unusable_count = 0
        self._embed, self._view = embed, view
        duration_s = sum(item.sample_count for item in items if item.sample_rate) / MIN_SAMPLE_RATE
        required_rate = _CANDIDATES_PER_SUGGESTION * suggestion_count / max(duration_s, 1)
        self._sample_rate = max(MIN_SAMPLE_RATE, required_rate)
        self._video_sample_count = round(duration_s * self._sample_rate)
        # Of identical files, only the first is read.
        first_copies = {item.content_digest: item for item in reversed(items)}
        self._items = [*reversed(first_copies.values())]
        self._stills: list[StillSample] = []  # of the usable images

    def scan(self, labelled: TrainingRecord | None) -> Iterator[Candidate]:
        """Yield a candidate per usable frame. Skip the image files that `labelled` has."""
        videos = [item.entry for item in self._items if item.sample_rate]
        stills = [item for item in self._items if not item.sample_rate]
        if labelled:
            stills = [item for item in stills if not labelled.has_file_digest(item.file_digest)]
        images = [item.entry for item in stills]
        total = len(images) + self._video_sample_count
        with tqdm(desc="Scanning", total=total, unit=" frames", leave=False, disable=None) as bar:
            for entry, timestamp_s, embedding in self._embed_files(images, videos):
                bar.update()
                self.frame_count += 1
                if embedding:
                    yield Candidate(entry.path, entry.topic, timestamp_s, *embedding)
                else:
                    self.unusable_count += 1

    def compute_burst_ids(self) -> dict[Path, str]:
        """Return an ID for each scanned image that has near-duplicates, shared by its whole burst.

        Training could not reconstruct a burst from the few suggested images alone.
        """
        files = [still.entry.path for still in self._stills]
        first_indices = merge_still_groups(np.arange(len(files)), self._stills)
        burst_sizes = np.bincount(first_indices)
        return {
            file: hashlib.sha256(self.file_digests[files[first_index]].encode()).hexdigest()
            for file, first_index in zip(files, first_indices, strict=True)
            if burst_sizes[first_index] > 1
        }

    def _embed_files(
        self, images: list[DatasetEntry], videos: list[DatasetEntry]
    ) -> Iterator[tuple[DatasetEntry, float | None, Embedding | None]]:
        """Yield (entry, timestamp_s, embedding) for each frame, and record the read errors."""
        outputs = map_with_prefetch(self._embed_image, images, WORKER_COUNT)
        for entry, output in zip(images, outputs, strict=True):
            if isinstance(output, str):
                self.read_errors[entry.path] = output
                continue
            embedding, signature = output
            if embedding:
                self._stills.append(StillSample(len(self._stills), entry, signature))
            yield entry, None, embedding
        for entry in videos:
            try:
                with VideoReader(entry.path, topic=entry.topic) as video:
                    frames = video.read_frames(rate=self._sample_rate)
                    for timestamp_s, embedding in map_with_prefetch(self._embed_frame, frames, 1):
                        yield entry, timestamp_s, embedding
            except BadFrame as error:
                self.read_errors[entry.path] = str(error)

    def _embed_image(self, entry: DatasetEntry) -> tuple[Embedding | None, NDArray] | str:
        """Return the embedding and the signature of an image file, or a read error's message."""
        try:
            frame = read_image(entry.path)
        except BadFrame as error:
            return str(error)
        return self._embed(frame, self._view), compute_signature(frame, self._view)

    def _embed_frame(self, timed_frame: tuple[float, Frame]) -> tuple[float, Embedding | None]:
        timestamp_s, frame = timed_frame
        return timestamp_s, self._embed(frame, self._view)
