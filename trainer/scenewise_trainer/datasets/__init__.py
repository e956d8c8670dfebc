"""Dataset readers, work items, the sample table and cross-validation folds."""
