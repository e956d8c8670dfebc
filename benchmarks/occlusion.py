"""How often an image fault is detected in simulated covers, and in scenes with poor visibility."""

import tempfile
from pathlib import Path

import cv2
import numpy as np

import scenewise
from benchmarks import common
from scenewise.commands import main as cli
from scenewise.imaging.frame import Frame
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View
from scenewise.quality.occlusion import detect_image_fault
from tests.support import lenses

FRAME_COUNT = 200
SEED = 777  # the detector's limits were chosen with other seeds
DATASETS = "scenes8 intel overhead weather aerial roads surface/frames daylight".split()
WATER_CLASSES = "overhead/riverlake aerial/pond aerial/port aerial/bridge aerial/river".split()


def has_image_fault(pixels, max_aspect=1):
    return detect_image_fault(resize_frame(Frame(pixels), View(), 160, max_aspect))[0] is not None


def simulate_frames(effect, paths, rng):
    """Yield FRAME_COUNT random images of `paths`, through `effect` and a simulated camera."""
    for frame_index, path_index in enumerate(rng.integers(len(paths), size=FRAME_COUNT)):
        radiance = effect(cv2.imread(str(paths[path_index])), rng)
        yield lenses.simulate_camera(radiance, lenses.SIZES[frame_index % 4], rng)


def print_count(name, flags):
    print(f"{name:32}{sum(flags):4} of {len(flags)}")


def crop_open_water(rng):
    """Yield the flattest patch of each aerial view of water, if it is flat, and green or blue."""
    for path in (path for name in WATER_CLASSES for path in common.find_files(name)):
        pixels = cv2.imread(str(path))
        size = len(pixels) // 4
        starts = range(0, 3 * size + 1, size // 2)
        patches = [pixels[y : y + size, x : x + size] for y in starts for x in starts]
        patch = min(patches, key=lambda patch: patch.std(axis=(0, 1)).sum())
        blue, green, red = patch.mean(axis=(0, 1))
        if patch.std(axis=(0, 1)).mean() < 3 and max(blue, green) > 1.2 * red:
            yield lenses.simulate_camera(patch, (320, 320), rng, (0.5, 3))


def report_featureless(scene_paths, rng):
    """Train with `--featureless water` on two thirds of the water, and three classes of land."""
    water = list(crop_open_water(rng))
    with tempfile.TemporaryDirectory() as directory:
        dataset, model_path = Path(directory, "data"), f"{directory}/water.model"
        (dataset / "water").mkdir(parents=True)
        for index, pixels in enumerate(water):
            if index % 3:
                cv2.imwrite(f"{dataset}/water/{index}.png", pixels)
        for name in ("field", "forest", "resident"):
            (dataset / name).symlink_to(common.get_data_path("overhead") / name)
        cli.main(["train", str(dataset), "--featureless", "water", "--out", model_path])
        model = scenewise.load(model_path)
    print_count("water", [has_image_fault(pixels) for pixels in water[::3]])
    covered = {cover.__name__: simulate_frames(cover, scene_paths, rng) for cover in lenses.COVERS}
    for name, frames in ({"water": water[::3]} | covered).items():
        is_blind = [model.classify(frame).status == "blind" for frame in frames]
        print_count(f"{name}, water declared", is_blind)


def main():
    files, rng = {name: common.find_files(name) for name in DATASETS}, np.random.default_rng(SEED)
    for name, paths in files.items():
        images = (cv2.imread(str(path)) for path in paths)
        print_count(name, [has_image_fault(i) or has_image_fault(i, np.inf) for i in images])
    scenes = files["scenes8"] + files["intel"]
    skies = [path for path in scenes if path.parent.name in ("coast", "opencountry", "highway")]
    real_fog = common.find_files("weather/fog")
    cases = [
        (effect, "", scenes) for effect in (*lenses.COVERS, lenses.apply_fog, lenses.apply_dusk)
    ]
    cases += [
        (effect, ", overhead", files["overhead"])
        for effect in (lenses.apply_fog, lenses.apply_dusk)
    ]
    cases += [(lenses.apply_dusk, ", in real fog", real_fog), (lenses.crop_open_sky, "", skies)]
    for effect, suffix, paths in cases:
        frames = simulate_frames(effect, paths, rng)
        print_count(effect.__name__ + suffix, [has_image_fault(frame) for frame in frames])
    report_featureless(scenes, rng)


if __name__ == "__main__":
    main()
