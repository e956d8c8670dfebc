"""The scenery paper's genetic algorithm (section 4), which selects the links of τ for one class."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

CROSSOVER_RATE = 0.7  # the fraction of parent pairs that are crossed; the rest are mutated
MUTATION_RATE = 0.1  # the fraction of genes that a mutation flips

FitnessFunction = Callable[[NDArray[np.bool_]], NDArray]  # (mask, gene) to a fitness from 0 to 1


def build_fitness_function(tau: NDArray, class_index: int, queries: NDArray) -> FitnessFunction:
    """Return the paper's Equation 16 for one class, as a function of masks over the links.

    `tau` is (class, link), and `queries` is (image, link) for images of that class. A mask's
    fitness is the fraction of those images whose nearest row of the masked τ is their class's. It
    is zero if the mask fails Equation 15, that is, if another class has a greater ρ (Equation 14,
    here in logarithms).
    """
    log_tau = np.log(np.maximum(tau.astype(np.float64), 1e-300)).T
    squared_errors = ((queries - tau[:, None]) ** 2).reshape(-1, tau.shape[1])  # by class and query

    def compute_fitness(masks: NDArray[np.bool_]) -> NDArray:
        fitness = np.zeros(len(masks))
        if (is_valid := (masks @ log_tau).argmax(axis=1) == class_index).any():
            valid_masks = masks[is_valid].T.astype(squared_errors.dtype)
            distances = (squared_errors @ valid_masks).reshape(len(tau), -1)
            true_class_distances = distances[class_index].copy()
            distances[class_index] = np.inf
            is_correct = (true_class_distances < distances.min(axis=0)).reshape(len(queries), -1)
            fitness[is_valid] = is_correct.sum(axis=0) / len(queries)
        return fitness

    return compute_fitness


def evolve_mask(
    compute_fitness: FitnessFunction,
    gene_count: int,
    population_size: int,
    generation_count: int,
    rng: np.random.Generator,
) -> tuple[NDArray[np.bool_], NDArray]:
    """Return the fittest mask of `gene_count` genes, and the best fitness of each generation.

    If every mask has zero fitness, the result keeps all genes.
    """
    # Densities are log-uniform, from one link to all. A class whose links are mostly weak passes
    # Equation 15 only under a sparse mask, so a half-full population would have no fit parent.
    densities = gene_count ** -rng.random((population_size, 1))
    population = rng.random((population_size, gene_count)) < densities
    fitness_curve, compute_fitness = np.ones(generation_count), _memoize(compute_fitness)
    for generation in range(generation_count):
        fitness = compute_fitness(population)
        ranked = population[np.argsort(-fitness, kind="stable")]
        fitness_curve[generation] = fitness.max()
        if fitness.max() == 1:
            break
        population = np.vstack([ranked[:1], _breed_offspring(ranked, rng)])[:population_size]
    return (ranked[0] if fitness_curve[-1] else np.ones(gene_count, bool)), fitness_curve


def _memoize(compute_fitness: FitnessFunction) -> FitnessFunction:
    """Cache the fitness of each mask. As the population converges, many masks recur."""
    cache: dict[bytes, float] = {}

    def compute_cached_fitness(masks: NDArray[np.bool_]) -> NDArray:
        keys = [mask.tobytes() for mask in masks]
        if new_rows := {key: row for row, key in enumerate(keys) if key not in cache}:
            new_fitness = compute_fitness(masks[list(new_rows.values())])
            cache.update(zip(new_rows, new_fitness.tolist(), strict=True))
        return np.array([cache[key] for key in keys])

    return compute_cached_fitness


def _breed_offspring(ranked: NDArray[np.bool_], rng: np.random.Generator) -> NDArray[np.bool_]:
    """Return children of the masks `ranked`, fittest first, by one-point crossover or mutation."""
    population_size, gene_count = ranked.shape
    pair_count = population_size // 2
    # Tournament selection: each parent is the fitter of two random masks.
    parents = ranked[rng.integers(population_size, size=(2, 2, pair_count)).min(axis=0)]
    is_before_cut = np.arange(gene_count) < rng.integers(1, gene_count, (pair_count, 1))
    crossed = np.where(is_before_cut, parents, parents[::-1])
    draws, flip_count = rng.random(parents.shape), max(1, round(MUTATION_RATE * gene_count))
    mutated = parents ^ (draws < np.partition(draws, flip_count, axis=2)[..., flip_count, None])
    is_crossed = rng.random((pair_count, 1)) < CROSSOVER_RATE
    return np.where(is_crossed, crossed, mutated).reshape(-1, gene_count)
