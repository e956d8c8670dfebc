"""Near-duplicate detection, which keeps related images in one cross-validation fold."""
