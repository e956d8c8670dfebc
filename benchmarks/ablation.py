"""The accuracy of a method without each of its components, on the same folds.

python -m benchmarks.ablation [METHOD...]
"""

import sys

from benchmarks import common

NO_GA = {"selector": {"kind": "none"}}
VARIANTS = {
    "as shipped": {},
    "without the GA": NO_GA,
    "without the links F (weight 0.001)": NO_GA | {"blocks": {"causality": {"link_weight": 0.001}}},
    "without the causality block": NO_GA | {"blocks": {"causality": False}},
}
VARIANTS_BY_METHOD = {
    "hybrid": {"the network alone": NO_GA | {"blocks": {"causality": False, "energies": False}}},
    "texture": {
        "the causality block alone": NO_GA | {"blocks": {"energies": False}},
        "the links F alone": NO_GA
        | {"blocks": {"energies": False, "causality": {"covariance": False}}},
    },
}


def measure_variants(method):
    """Yield a row for each variant: its accuracy on each dataset, and its summed error rate."""
    for name, overrides in (VARIANTS | VARIANTS_BY_METHOD[method]).items():
        runs = (common.train_model(dataset, method, overrides) for dataset in common.SCENE_DATASETS)
        accuracies = [common.compute_accuracy(run) for run in runs]
        yield name, *common.format_values([*accuracies, 300 - sum(accuracies)])


if __name__ == "__main__":
    header = ["Variant", *common.SCENE_DATASETS, "Errors"]
    for method in sys.argv[1:] or VARIANTS_BY_METHOD:
        common.print_table(f"Ablation of {method}, %", header, measure_variants(method))
