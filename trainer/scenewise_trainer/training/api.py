"""Train a model and write its file. Nothing here prints, or changes the state of the process."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scenewise.common.atomic_write import check_writable
from scenewise.media.file_discovery import format_path
from scenewise.model_format.archive import MODEL_FILE_TYPE
from scenewise.model_format.manifest import Manifest
from scenewise_export.model_writer import write_model
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.mpi.cluster import Cluster
from scenewise_trainer.mpi.stage_timer import time_stage
from scenewise_trainer.training.options import TrainingOptions
from scenewise_trainer.training.packaging import build_model_file
from scenewise_trainer.training.pipeline import run_training


@dataclass(frozen=True)
class TrainingResult:
    model_path: Path
    manifest: Manifest  # its `validation` has the cross-validated metrics
    predictions: Sequence[SamplePrediction]  # held out; empty except on the root rank
    read_errors: dict[Path, str]  # the first error in each file that could not be read in full


def train_model(
    data_paths: Sequence[Path],
    output_path: Path,
    options: TrainingOptions,
    cluster: Cluster | None = None,
) -> TrainingResult:
    """Train on the datasets in `data_paths`, write the model to `output_path`, and describe it.

    A dataset is a directory of class directories, or a CSV file. With a `cluster`, every rank must
    call this function; without one, it runs in this process alone. Raise ScenewiseError for invalid
    input, or if `output_path` holds anything other than a model.
    """
    cluster = cluster or Cluster()
    cluster.run_on_root(lambda: check_writable(output_path, MODEL_FILE_TYPE))
    run = run_training(data_paths, cluster.run_on_root(options.load_recipe), options, cluster)

    @time_stage("Exporting", serial=True)
    def export_model() -> Manifest:
        file = build_model_file(run, format_path(Path(options.method).name))
        write_model(file, output_path)
        return file.manifest

    manifest = cluster.run_on_root(export_model)
    return TrainingResult(output_path, manifest, run.validation.predictions, run.read_errors)
