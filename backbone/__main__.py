"""Distil the bundled network from a directory of images, and quantize it to int8."""

import argparse
import hashlib
import logging
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from backbone.architecture import INPUT_SIZE, Student, load_student, save_student
from backbone.distillation import TrainingData, train_student
from backbone.images import find_images, read_images
from backbone.quantization import quantize_student
from backbone.targets import compute_targets
from backbone.teachers import DINOV2, SIGLIP, Teachers
from backbone.views import STORED_SIZE, sample_views
from scenewise.common.config_parser import check_range
from scenewise.errors import ScenewiseError

log = logging.getLogger("backbone")

FLOAT_FILE, INT8_FILE = "small.safetensors", "scenewise-small.safetensors"
CALIBRATION_IMAGE_COUNT = 500
MIN_IMAGE_COUNT = 16


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m backbone",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("images", type=Path, help="a directory of unlabelled images, at any depth")
    add("--overhead", type=Path, help="a second directory, of overhead (nadir) images")
    add("--out", type=Path, default=Path("build/backbone"), help="the directory to write")
    add("--views", type=int, default=8, help="augmented views of each image")
    add("--steps", type=int, default=54_000, help="optimizer steps")
    add("--batch-size", type=int, default=1024, help="views in each step")
    add("--seed", type=int, default=0, help="the seed of all random draws")
    add("--dinov2", default=DINOV2, help="the DINOv2 teacher's hub name or directory")
    add("--siglip", default=SIGLIP, help="the SigLIP 2 teacher's hub name or directory")
    add("--weights", type=Path, help="quantize these float weights, and skip the distillation")
    return parser.parse_args(argv)


def distill_student(arguments: argparse.Namespace, path_groups: list[list[Path]]) -> Student:
    """Train a student on `path_groups`: the upright images, and optionally the overhead ones."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    upright, *overhead = (read_images(paths, STORED_SIZE) for paths in path_groups)
    images = torch.cat([upright, *overhead]).to(device)
    image_index = torch.randperm(len(images) * arguments.views, device=device) % len(images)
    views = sample_views(image_index, is_overhead=image_index >= len(upright))
    log.info(
        "Computing targets for %d views of %d images on %s", len(image_index), len(images), device
    )
    teachers = Teachers(arguments.dinov2, arguments.siglip, device)
    targets = compute_targets(teachers, images, views, min(arguments.batch_size, 256))
    return train_student(
        TrainingData(images, views, targets), arguments.steps, arguments.batch_size
    )


def read_calibration_images(paths: list[Path]) -> torch.Tensor:
    """Return up to CALIBRATION_IMAGE_COUNT images, evenly spaced over `paths`."""
    pixels = read_images(paths[:: -(-len(paths) // CALIBRATION_IMAGE_COUNT)], INPUT_SIZE)
    if len(pixels) < MIN_IMAGE_COUNT:
        raise ScenewiseError(
            f"There are {len(pixels)} readable images, and the minimum is {MIN_IMAGE_COUNT}. "
            "Add more."
        )
    return pixels


def make_backbone(arguments: argparse.Namespace) -> None:
    """Write the float weights, unless --weights gives them, and then the int8 weights."""
    check_range("--views", arguments.views, 1, 1000)
    check_range("--steps", arguments.steps, 1, 10**9)
    check_range("--batch-size", arguments.batch_size, 2, 2**16)
    path_groups = [*map(find_images, filter(None, [arguments.images, arguments.overhead]))]
    pixels = read_calibration_images([path for paths in path_groups for path in paths])
    float_path = arguments.weights or arguments.out / FLOAT_FILE
    int8_path = arguments.out / INT8_FILE
    for path in [int8_path] if arguments.weights else [int8_path, float_path]:
        if path.exists():
            raise ScenewiseError(f"{path} exists. Delete it, or choose another --out.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(arguments.seed)
    if not arguments.weights:
        save_student(distill_student(arguments, path_groups), float_path)
        print(f"Wrote {float_path}")
    student = load_student(float_path)
    tensors = quantize_student(student, pixels.permute(0, 3, 1, 2))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, int8_path)
    print(f"Wrote {int8_path}, with SHA-256 {hashlib.sha256(int8_path.read_bytes()).hexdigest()}")


def main(argv: list[str] | None = None) -> int:
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    try:
        make_backbone(parse_arguments(argv))
    except (ScenewiseError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
