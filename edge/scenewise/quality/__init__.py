"""Detection of image faults: occluded, featureless and frozen cameras."""
