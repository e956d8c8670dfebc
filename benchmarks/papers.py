"""The time per frame of each paper's method, beside the peer and its tests' reference code."""

import warnings

from benchmarks import common
from benchmarks.peer import Peer
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from tests.support import paper_references as reference

REFERENCE_FRAME_COUNT = 5


def compute_mutual_information(image, blocks):
    filtered = reference.apply_median_filter(reference.convert_to_grayscale(image))
    intensities, block = reference.remove_background(filtered), blocks.mutual_information
    return reference.compute_tile_information(intensities, block.tile, block.bins)


def compute_laws(image, blocks):
    return [
        reference.compute_laws_statistics(reference.convert_to_grayscale(image), size)
        for size in blocks.laws.sizes
    ]


def compute_granger(image, blocks):
    return reference.compute_granger_query(image, blocks.causality)


# The dataset, the method, overrides of its recipe, and its reference implementation.
CASES = {
    "granger": ("scenes8", "granger", {}, compute_granger),
    "mutual-information": ("leaves", "mutual-information", {}, compute_mutual_information),
    "laws": ("butterflies", "laws", {}, compute_laws),
    "laws at the paper's 512": ("butterflies", "laws", {"side": 512}, compute_laws),
}


def measure_reference_ms(extractor, compute_features, frames):
    """Return the median time of a reference implementation, including the resize."""

    def process_frame(pixels):
        image = extractor.preprocess_frame(Frame(pixels), View())
        compute_features(image, extractor.settings.blocks)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # statsmodels warns about collinear series
        options = {"turn_length": len(frames), "pass_count": 1}
        return common.measure_median_ms([process_frame], frames, **options)[0]


def main():
    common.print_machine()
    peer, frames = Peer(), common.generate_frames(640, 480, 200)
    models = [
        common.save_and_load(common.train_model(dataset, method, overrides), method)
        for dataset, method, overrides, _ in CASES.values()
    ]
    functions = [model.classify for model in (peer, *models)]
    peer_ms, *models_ms = common.measure_median_ms(functions, frames)
    rows, frames = [["peer", f"{peer_ms:.2f}", "1.0", ""]], frames[:REFERENCE_FRAME_COUNT]
    for name, model, model_ms in zip(CASES, models, models_ms, strict=True):
        reference_ms = measure_reference_ms(model.extractor, CASES[name][-1], frames)
        rows.append([name, f"{model_ms:.2f}", f"{peer_ms / model_ms:.1f}", f"{reference_ms:.0f}"])
    header = ["Method", "ms a frame", "Times as fast as the peer", "Reference, ms"]
    common.print_table("The papers' methods on 640×480 frames, one thread", header, rows)


if __name__ == "__main__":
    main()
