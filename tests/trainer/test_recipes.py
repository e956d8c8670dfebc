"""Loading and validating recipes."""

import dataclasses
import json
import re
import unicodedata
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest

from scenewise.common.config_parser import parse_config
from scenewise.errors import ScenewiseError
from scenewise_trainer.recipe import BUILT_IN_RECIPES, Recipe, load_recipe

PATCHES_RECIPE = 'extends = "granger"\nblocks.causality.patches = "patches"'


def write_recipe(directory, text):
    (directory / "mine.toml").write_text(text, encoding="utf-8")
    return str(directory / "mine.toml")


def write_patches(directory, name, *colors):
    (directory / "patches" / name).mkdir(parents=True)
    for index, rgb in enumerate(colors):
        pixels = np.full((3 + 9 * index, 20, 3), rgb[::-1], np.uint8)
        cv2.imencode(".png", pixels)[1].tofile(directory / "patches" / name / f"{index}.PNG")


@pytest.mark.parametrize("method", BUILT_IN_RECIPES)
def test_recipe_round_trips_through_json(method):
    recipe = load_recipe(method)
    assert (
        parse_config(Recipe, json.loads(json.dumps(dataclasses.asdict(recipe))), method) == recipe
    )


@pytest.mark.parametrize(
    ("base", "line", "expected_value"),
    [
        ("laws", "blocks.laws.sizes = [4]", "blocks.laws.sizes"),
        ("laws", "blocks.laws.sizes = []", "`sizes`"),
        ("laws", "blocks.laws.sizes = [3, 3]", "`sizes`"),
        ("laws", "blocks.laws = false", "`blocks`"),
        ("laws", "blocks.mutual-information.tile = 4", "'mutual_information'"),
        ("Laws", "selector.keep = 0", "`keep`"),
        ("laws", 'selector.kind = "ga"', "selector.kind"),
        ("laws", 'selector.kind = "threshold"', "selector.kind"),
        ("laws", 'classifier.kind = "nearest-tau"', "classifier.kind"),
        ("laws", 'classifier.kind = "SVM"', "'svm'"),
        ("laws", "classifier.degree = 2", "`classifier.degree`"),
        ("laws", "classifier.hidden = 1.5", "classifier.hidden"),
        ("mutual-information", "blocks.mutual_information.tile = 7", "`tile`"),
        ("mutual-information", "classifier.momentum = 1", "`momentum`"),
        ("granger", "selector.drop = 0.5", "`selector.drop`"),
        ("granger", "blocks.laws = {}", "classifier.kind"),
        ("granger", "blocks.causality.textures = 6", "blocks.causality.textures"),
        ("granger", "blocks.causality.windows = { rows = 2, columns = 2 }", "`lag`"),
        ("granger", "blocks.causality.ranges.sea = [0, 1, 2, 3, 4, 5]", "`ranges`"),
        (
            "granger",
            "blocks.causality.ranges = { a = [0, 9, 0, 9, 0, 9], sky = [93, 113, 0, 9, 255, 61] }",
            "ranges.sky",
        ),
        ("granger", 'blocks.causality.patches = "nowhere"', "blocks.causality.patches"),
        ("granger", 'blocks.causality.patches = "~nobody-here"', "blocks.causality.patches"),
        ("texture", "classifier.hidden = 5", '"mlp"'),
        ("granger", "blocks.causality.patches = 3", "blocks.causality.patches"),
        ("texture", 'blocks.causality.patches = "."', "`blocks.causality.patches`"),
        ("granger", "blocks.causality.half_size = true", "half_size`"),
        ("hybrid", "side = 152", "multiple of 16"),
        ("hybrid", "side = 64", "`side`"),
        ("texture", "side = 132", "multiple of 8"),
        ("laws", "side = 130", "multiple of 4"),
        ("law", "", "'laws'"),
    ],
)
def test_error_names_the_file_and_the_key(tmp_path, base, line, expected_value):
    with pytest.raises(ScenewiseError, match=f"mine.toml.*{re.escape(expected_value)}"):
        load_recipe(write_recipe(tmp_path, f'extends = "{base}"\n{line}'))


def test_built_in_recipes_name_no_file():
    """So every path in a user's recipe is relative to that file, even with `extends`."""
    for method in BUILT_IN_RECIPES:
        json.dumps(dataclasses.asdict(load_recipe(method)))  # raises on a Path


def test_ranges_span_two_standard_deviations_with_circular_hue(tmp_path):
    write_patches(tmp_path, "grey", (100, 100, 100), (120, 120, 120))
    write_patches(tmp_path, "red", (200, 60, 40), (200, 40, 60))
    write_patches(tmp_path, "rainbow", (200, 0, 0), (0, 200, 0), (0, 0, 200))
    ranges = load_recipe(write_recipe(tmp_path, PATCHES_RECIPE)).blocks.causality.ranges
    hue_margin = np.degrees(np.arctan2(20 * 0.75**0.5, 150))  # 2σ, on a scale of half degrees
    assert ranges["red"] == pytest.approx(
        (180 - hue_margin, hue_margin, 152, 154, 99, 101), abs=0.01
    )
    assert ranges["grey"][2:] == (0, 1, 90, 130)
    assert ranges["rainbow"][:2] == (0, 180)


def test_error_names_a_texture_without_patches(tmp_path):
    write_patches(tmp_path, "sea", (0, 0, 200))
    write_patches(tmp_path, "sand")
    with pytest.raises(ScenewiseError, match=r"patches.*sand"):
        load_recipe(write_recipe(tmp_path, PATCHES_RECIPE))


def test_model_from_patches_ignores_stray_files_and_stores_no_path(
    run_training, tmp_path, small_dataset
):
    colors = {"sky": (150, 200, 245), "sea": (50, 120, 170), "forêt": (40, 95, 45)}
    for name, rgb in (colors | {"hay": (180, 165, 70), "wall": (120, 120, 125)}).items():
        write_patches(tmp_path, unicodedata.normalize("NFD", name), rgb, np.add(rgb, (-20, 5, 9)))
    for stray_name in (".DS_Store", "notes.txt", "sea/._0.PNG", "sea/corrupted.jpg"):
        (tmp_path / "patches" / stray_name).write_text("not an image")
    result = run_training(small_dataset, "--method", write_recipe(tmp_path, PATCHES_RECIPE))
    model = result.load_model()
    assert model.fitted_parameters["causality"].names == ("forêt", "hay", "sea", "sky", "wall")
    assert model.file.arrays["tau"].shape == (4, 5 * 4)
    assert "corrupted.jpg" in result.stderr
    with zipfile.ZipFile(result.model_path) as archive:
        assert not any(tmp_path.name.encode() in archive.read(name) for name in archive.namelist())


def test_documentation_lists_every_key():
    def iter_keys(settings):
        for field in dataclasses.fields(settings):
            yield field.name
            if dataclasses.is_dataclass(value := getattr(settings, field.name)):
                yield from iter_keys(value)

    blocks = {name: {} for name in Recipe.__dataclass_fields__["blocks"].type.__dataclass_fields__}
    text = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
    keys = iter_keys(parse_config(Recipe, {"side": 160, "blocks": blocks}, "all"))
    keys = set(keys) - {"tuned", "maps"}  # only the trainer sets these
    assert not [key for key in keys if not re.search(rf"[`.\[]{key}[`.\]]", text)]


MOBILENET_LAYERS = ("1.1", "2.0", "2.2", "3.1", "4.0", "4.1")


@pytest.mark.parametrize(
    ("base", "table", "name", "layers"),
    [
        ("hybrid", 'name = "mobilenetv3-large"', "mobilenetv3-large", MOBILENET_LAYERS),
        ("hybrid", 'name = "mobilenetv3-small"\nlayers = ["2.1"]', "mobilenetv3-small", ("2.1",)),
        ("hybrid", 'layers = ["head"]', "scenewise-small", ("head",)),
        ("texture", "", "mobilenetv3-small", MOBILENET_LAYERS),
        ("texture", 'name = "dinov2-small"', "dinov2-small", ("11.class", "11.patches")),
    ],
)
def test_layers_are_not_inherited_if_the_network_or_layers_change(
    tmp_path, base, table, name, layers
):
    path = write_recipe(tmp_path, f'extends = "{base}"\n[blocks.network]\n{table}')
    network = load_recipe(path).blocks.network
    assert (network.name, network.layers, network.grid_layers) == (name, layers, ())


def test_layers_are_inherited_for_the_same_network(tmp_path):
    path = write_recipe(tmp_path, 'extends = "hybrid"\nblocks.network.name = "scenewise-small"')
    assert load_recipe(path).blocks == load_recipe("hybrid").blocks
