"""Data augmentation: transforms, corruptions and synthetic negatives."""
