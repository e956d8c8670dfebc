"""The recipe schema and its loader. A recipe names feature blocks, a selector and a classifier."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal, get_args

from scenewise.common.config_parser import check_range, parse_config, read_toml
from scenewise.errors import ScenewiseError, format_suggestion
from scenewise.features.extractor import FeatureSettings
from scenewise.inference.evidence import FAULTS
from scenewise_export.backbones.registry import get_network
from scenewise_trainer.datasets.hsi_ranges import fit_hsi_ranges

BUILT_IN_RECIPES = {
    path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))
}
AugmentationKind = Literal["crop", "roll", "noise", "blur", "exposure", "specks", "haze", "mirror"]
AUGMENTATION_KINDS: tuple[AugmentationKind, ...] = get_args(AugmentationKind)
_NETWORK_TABLES = ("blocks.network", "blocks.large_network")
_PATCHES_KEY = "blocks.causality.patches"
# For each key that selects a kind, and each of its values: the sibling keys that only it reads.
_KEYS_BY_KIND = {
    "blocks.causality.dictionary": {
        "learned": "textures half_size",
        "hsi": "windows ranges patches",
    },
    "selector.kind": {
        "threshold": "drop",
        "ga": "population generations",
        "information-gain": "keep",
    },
    "classifier.kind": {
        "linear": "shrinkage",
        "svm": "degree cost",
        "mlp": "hidden learning_rate momentum epochs",
        "elm": "hidden",
    },
}


@dataclass(frozen=True)
class SelectorSettings:
    """The recipe's [selector] table: which features or links the classifier reads."""

    kind: Literal["none", "threshold", "ga", "information-gain"] = "none"
    drop: float = 0.25
    population: int = 21
    generations: int = 100
    keep: int = 50

    def __post_init__(self) -> None:
        check_range("population", self.population, 3, 1001)
        check_range("generations", self.generations, 1, 10_000)
        check_range("drop", self.drop, 0, 0.99)
        check_range("keep", self.keep, 1, 100_000)


@dataclass(frozen=True)
class ClassifierSettings:
    """The recipe's [classifier] table."""

    kind: Literal["linear", "nearest-tau", "nearest-neighbour", "svm", "mlp", "elm"] = "linear"
    shrinkage: float = 0.2
    degree: int = 1
    cost: float = 10.0
    hidden: int | None = None  # neurons; by default as in the classifier's paper
    learning_rate: float = 0.01
    momentum: float = 0.9
    epochs: int = 1000

    def __post_init__(self) -> None:
        check_range("shrinkage", self.shrinkage, 0.0001, 1)
        check_range("degree", self.degree, 1, 5)
        check_range("cost", self.cost, 0.001, 1000)
        check_range("learning_rate", self.learning_rate, 1e-6, 1)
        check_range("momentum", self.momentum, 0, 0.999)
        check_range("epochs", self.epochs, 1, 100_000)
        if self.hidden is not None:
            check_range("hidden", self.hidden, 1, 10_000)


@dataclass(frozen=True)
class AugmentationSettings:
    """The recipe's [augment] table. `copies` is the number of augmented samples per image."""

    kinds: tuple[AugmentationKind, ...] = AUGMENTATION_KINDS
    copies: int = len(AUGMENTATION_KINDS)
    any_heading: bool = False

    def __post_init__(self) -> None:
        check_range("copies", self.copies, 0, 63)
        if len(set(self.kinds)) < len(self.kinds) or (self.copies and not self.kinds):
            raise ScenewiseError(
                f"`kinds` is {list(self.kinds)}. List none twice, and at least one unless `copies` "
                "is 0."
            )
        if self.any_heading and not self.copies:
            raise ScenewiseError(
                "`any_heading` rotates the augmented samples, but `copies` is 0. Set `copies`, or "
                "pass --copies 8."
            )

    @property
    def kind_sequence(self) -> list[AugmentationKind]:
        """The augmentation kind of each of an image's augmented samples."""
        return list(islice(cycle(self.kinds), self.copies))

    @property
    def variant_count(self) -> int:
        """Variants per image: the original, its augmented samples and its synthetic negatives.

        There is one negative for each fault, unless there is no augmentation.
        """
        return 1 + self.copies + len(FAULTS) * bool(self.copies)

    def drop_kinds(self, kinds: Collection[str]) -> "AugmentationSettings":
        """Return these settings without the augmented samples of those `kinds`."""
        remaining = [kind for kind in self.kind_sequence if kind not in kinds]
        return replace(self, kinds=tuple(dict.fromkeys(remaining)), copies=len(remaining))


@dataclass(frozen=True)
class Recipe(FeatureSettings):
    """All the settings of a method. docs/recipes.md describes each key."""

    selector: SelectorSettings = field(default_factory=SelectorSettings)
    classifier: ClassifierSettings = field(default_factory=ClassifierSettings)
    augment: AugmentationSettings = field(default_factory=AugmentationSettings)
    tuned: tuple[str, ...] = ()  # the dotted keys that the trainer tunes; a file cannot set this

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, kind in (("selector", self.selector.kind), ("classifier", self.classifier.kind)):
            if kind in ("threshold", "ga", "nearest-tau") and not self.blocks.causality:
                raise ScenewiseError(
                    f"`{key}.kind` is {kind!r}, which needs τ. Add [blocks.causality], or choose "
                    "another kind."
                )
        if self.classifier.kind == "nearest-tau" and len(self.blocks.enabled) > 1:
            raise ScenewiseError(
                '`classifier.kind` "nearest-tau" reads only τ. Remove the other blocks.'
            )

    def replace_value(self, key: str, value: object) -> "Recipe":
        """Return a copy with `value` for a dotted `key`, such as "classifier.shrinkage"."""
        return _replace_nested_field(self, key.split("."), value)


def load_recipe(method: str, overrides: dict[str, Any] | None = None) -> Recipe:
    """Return the recipe of a built-in name or a TOML file, with the table `overrides` merged in.

    The result's `tuned` lists the tunable keys that neither a user's file nor `overrides` sets.
    Raise ScenewiseError, naming the file and the key, if the recipe is invalid.
    """
    file_table, directory = _read_recipe_table(method), Path(method).parent
    table = deepcopy(_merge_tables(_resolve_extends(file_table, method), overrides or {}))
    if (patches := _get_value(table, _PATCHES_KEY)) is not None:
        del table["blocks"]["causality"]["patches"]
    if "tuned" in table:
        raise ScenewiseError(f"{method}: unknown key `tuned`. To pin a setting, give its value.")
    if isinstance(kinds := _get_value(table, "augment.kinds"), list):
        table["augment"].setdefault("copies", len(kinds))
    recipe = _fill_default_layers(parse_config(Recipe, table, method, directory), table, method)
    user_table = {} if method.lower() in BUILT_IN_RECIPES else file_table
    _check_unused_keys(user_table, recipe, method)
    pinned = _merge_tables(user_table, overrides or {})
    tuned_keys = [] if "max_aspect" in table else ["max_aspect"]
    tuned_keys += [key for key in _list_tunable_keys(recipe) if _get_value(pinned, key) is None]
    recipe = replace(recipe, tuned=tuple(tuned_keys))
    if patches is None:
        return recipe
    if not isinstance(patches, str) or _get_value(table, "blocks.causality.ranges") is not None:
        raise ScenewiseError(
            f"{method}: `{_PATCHES_KEY}` must be a directory's path in quotes, and replaces "
            "`ranges`. Give only one of them."
        )
    # The recipe keeps the fitted ranges and not the directory, so that a model file holds no path.
    assert recipe.blocks.causality
    try:
        patches_directory = parse_config(Path, patches, method, directory)
        ranges = fit_hsi_ranges(patches_directory, recipe.blocks.causality.windows.window)
        return recipe.replace_value("blocks.causality.ranges", ranges)
    except ScenewiseError as error:
        raise ScenewiseError(f"{method}: from `{_PATCHES_KEY}`, {error}") from None


def _list_tunable_keys(recipe: Recipe) -> list[str]:
    """Return the keys that tuning may change. A built-in recipe gives their initial values."""
    keys = ["augment.kinds"] if recipe.augment.copies else []
    if recipe.classifier.kind == "linear":
        keys += ["classifier.shrinkage"]
        # Only the ratios of the weights matter, so the last block's weight stays fixed.
        keys += [f"blocks.{name}.weight" for name in recipe.blocks.enabled][:-1]
    return keys


def _read_recipe_table(method: str) -> dict[str, Any]:
    """Return the TOML table of a built-in name or a file, without what it inherits."""
    path = BUILT_IN_RECIPES.get(method.lower(), Path(method))
    if not path.is_file() and path.suffix.lower() != ".toml":
        suggestion = format_suggestion(method, BUILT_IN_RECIPES)
        raise ScenewiseError(f"No method or recipe file {method!r}. {suggestion}")
    return read_toml(path)


def _resolve_extends(table: dict[str, Any], method: str) -> dict[str, Any]:
    """Return `table` merged over the built-in recipe that it extends. Removes its `extends` key."""
    if "extends" not in table:
        return table
    base_name = str(table.pop("extends")).lower()
    if base_name not in BUILT_IN_RECIPES:
        suggestion = format_suggestion(base_name, BUILT_IN_RECIPES)
        raise ScenewiseError(f"{method}: `extends` cannot be {base_name!r}. {suggestion}")
    base_table = _resolve_extends(_read_recipe_table(base_name), base_name)
    for key in _NETWORK_TABLES:
        base_network, network = _get_value(base_table, key), _get_value(table, key)
        if isinstance(base_network, dict) and isinstance(network, dict):
            _drop_inherited_layers(base_network, network)
    return _merge_tables(base_table, table)


def _drop_inherited_layers(base_network: dict[str, Any], network: dict[str, Any]) -> None:
    """Remove from the table `base_network` the layer names that `network` must not inherit.

    `layers` is valid for one network only, and `grid_layers` for one choice of `layers`.
    """
    is_other_name = network.get("name") not in (None, base_network.get("name"))
    if is_other_network := is_other_name or "file" in network:
        base_network.pop("layers", None)
    if is_other_network or "layers" in network:
        base_network.pop("grid_layers", None)


def _fill_default_layers(recipe: Recipe, table: dict[str, Any], method: str) -> Recipe:
    """Return `recipe` with the default layers of each built-in network that `table` gives none."""
    for network in recipe.blocks.networks:
        key = f"blocks.{network.graph_name}"
        if not network.file and _get_value(table, f"{key}.layers") is None:
            try:
                layers = get_network(network.name).default_layers
                recipe = recipe.replace_value(f"{key}.layers", layers)
            except ScenewiseError as error:
                raise ScenewiseError(f"{method}: in [{key}], {error}") from None
    return recipe


def _check_unused_keys(user_table: dict[str, Any], recipe: Recipe, method: str) -> None:
    """Raise ScenewiseError for a key that has no effect. Inherited keys may be unused."""
    for network in recipe.blocks.networks:
        prefix = f"blocks.{network.graph_name}"
        if _get_value(user_table, f"{prefix}.file") and _get_value(user_table, f"{prefix}.name"):
            raise ScenewiseError(f"{method}: [{prefix}] has both `name` and `file`. Keep one.")
        if network.maps:
            raise ScenewiseError(f"{method}: the trainer fills in `{prefix}.maps`. Remove it.")
    for kind_key, keys_by_kind in _KEYS_BY_KIND.items():
        prefix, kind_name = kind_key.rsplit(".", 1)
        selected_kind = _get_value(asdict(recipe), kind_key)
        used_keys = keys_by_kind.get(selected_kind, "").split()
        for kind, keys in keys_by_kind.items():
            for key in keys.split():
                if key not in used_keys and _get_value(user_table, f"{prefix}.{key}") is not None:
                    raise ScenewiseError(
                        f"{method}: `{prefix}.{key}` does nothing while `{kind_name}` is "
                        f'{selected_kind!r}. Remove it, or set `{kind_name}` to "{kind}".'
                    )


def _get_value(table: Any, key: str) -> Any:
    """Return the value of a dotted `key` in nested tables, or None if it is absent."""
    for name in key.split("."):
        table = table.get(name) if isinstance(table, dict) else None
    return table


def _merge_tables(base: Any, overrides: Any) -> Any:
    """Return `base` with `overrides` merged in recursively. Any other value replaces the old."""
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    return base | {key: _merge_tables(base.get(key), value) for key, value in overrides.items()}


def _replace_nested_field(settings: Any, field_names: list[str], value: object) -> Any:
    """Return a copy of nested dataclasses, with `value` at the path `field_names`."""
    name, *inner_names = field_names
    if inner_names:
        value = _replace_nested_field(getattr(settings, name), inner_names, value)
    return replace(settings, **{name: value})
