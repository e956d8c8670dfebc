"""Recipes that train quickly, as TOML text to which more dotted keys can be appended.

Hyperparameter tuning takes most of the time of a small training run. The trainer does not tune a
key that a recipe file gives, so these recipes repeat the built-in starting values.
"""

_ALL_AUGMENTATIONS = """
augment.kinds = ["crop", "roll", "noise", "blur", "exposure", "specks", "haze", "mirror"]
"""
TEXTURE_RECIPE = f"""
extends = "texture"
blocks.causality.weight = 1
classifier.shrinkage = 0.15
{_ALL_AUGMENTATIONS}"""
HYBRID_RECIPE = f"""
extends = "hybrid"
blocks.causality.weight = 0.35
blocks.energies.weight = 0.35
classifier.shrinkage = 0.5
{_ALL_AUGMENTATIONS}"""
QUICK_RECIPE = TEXTURE_RECIPE + "blocks.causality.textures = 4\nselector.generations = 3\n"
