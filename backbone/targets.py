"""The student's regression targets: the teachers' features, reduced by PCA."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from backbone.architecture import EMBEDDING_SIZE, TOKEN_CHANNELS, TOKEN_GRID_SIZE
from backbone.teachers import TEACHER_INPUT_SIZE, TeacherFeatures, Teachers
from backbone.views import Views, render_views

EMBEDDING_WEIGHTS = (0.55, 0.55, 0.75)  # the total deviation of each of the teachers' embeddings
PCA_VIEW_COUNT = 16_384
TOKEN_SCALE = 12  # tokens are stored as int8, in units of 1 / TOKEN_SCALE


class Targets(NamedTuple):
    """The regression targets, with one row per view. Both have a mean variance of one."""

    embeddings: Tensor  # float16 (view, EMBEDDING_SIZE)
    tokens: Tensor  # int8 (view, TOKEN_CHANNELS, TOKEN_GRID_SIZE, TOKEN_GRID_SIZE)


class Projection(NamedTuple):
    """An affine map from (row, input) to (row, component)."""

    mean: Tensor
    matrix: Tensor

    def project(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) @ self.matrix


def compute_targets(teachers: Teachers, images: Tensor, views: Views, batch_size: int) -> Targets:
    """Return the targets of `views`, which must be shuffled: the PCA is fitted on the first."""
    view_count, device = len(views.image_index), images.device
    batches = torch.arange(view_count, device=device).split(batch_size)
    features: Iterator[TeacherFeatures] = (
        teachers.compute_features(render_views(images, views.select(rows), TEACHER_INPUT_SIZE))
        for rows in tqdm(batches, "Teachers", disable=None)
    )
    sample = list(islice(features, -(-PCA_VIEW_COUNT // batch_size)))
    embedding_projection = _fit_embedding_projection(sample)
    all_tokens = torch.cat([batch.tokens.flatten(0, 2) for batch in sample])
    token_projection = fit_pca(all_tokens, TOKEN_CHANNELS)

    token_shape = view_count, TOKEN_CHANNELS, TOKEN_GRID_SIZE, TOKEN_GRID_SIZE
    targets = Targets(
        torch.empty(view_count, EMBEDDING_SIZE, dtype=torch.float16, device=device),
        torch.empty(token_shape, dtype=torch.int8, device=device),
    )
    for rows, batch in zip(batches, chain(sample, features), strict=True):
        embeddings = embedding_projection.project(torch.cat(batch.embeddings, 1))
        tokens = TOKEN_SCALE * token_projection.project(batch.tokens).permute(0, 3, 1, 2)
        targets.embeddings[rows] = embeddings.half()
        targets.tokens[rows] = tokens.round().clamp(-127, 127).to(torch.int8)
    return targets


def fit_pca(rows: Tensor, component_count: int) -> Projection:
    """Return the projection on the leading components, scaled to a mean variance of one."""
    variances, vectors = torch.linalg.eigh(torch.cov(rows.T).double())
    scale = variances[-component_count:].mean().rsqrt()
    return Projection(rows.mean(0), (vectors[:, -component_count:].flip(1) * scale).float())


def _fit_embedding_projection(sample: list[TeacherFeatures]) -> Projection:
    """Return the PCA of the teachers' concatenated embeddings, weighted by EMBEDDING_WEIGHTS."""
    parts = [torch.cat(part) for part in zip(*(batch.embeddings for batch in sample), strict=True)]
    scale = torch.cat(
        [
            (weight * part.var(0).sum().rsqrt()).expand(part.shape[1])
            for weight, part in zip(EMBEDDING_WEIGHTS, parts, strict=True)
        ]
    )
    mean, components = fit_pca(torch.cat(parts, 1) * scale, EMBEDDING_SIZE)
    # A random rotation gives every output about the same variance, and keeps all distances.
    rotation = torch.linalg.qr(torch.randn(EMBEDDING_SIZE, EMBEDDING_SIZE, device=scale.device)).Q
    return Projection(mean / scale, scale[:, None] * components @ rotation)
