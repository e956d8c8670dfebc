"""Reports which pipeline stages several models compute only once."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

from scenewise.pipeline.settings import PipelineSettings

if TYPE_CHECKING:
    from scenewise.inference.model import Model

log = logging.getLogger(__name__)


def format_shared_stages(models: "Mapping[str, Model]", settings: PipelineSettings) -> str:
    """Return one line that lists the stages that each group of models shares.

    Models share preprocessing if their views and preprocessing settings are equal. Such models
    also share each feature block whose descriptor key is equal.
    """
    model_names: dict[tuple[str, Hashable], list[str]] = defaultdict(list)  # by stage and inputs
    for name, model in models.items():
        view = model.view.with_overrides(settings.rotate, settings.region)
        for stage, key in {"preprocessing": "", **model.plan.descriptor_key_by_block}.items():
            model_names[stage, (view, model.preprocessing_key, key)].append(name)
    stages_by_group: dict[str, list[str]] = defaultdict(list)
    for (stage, _), names in model_names.items():
        if len(names) > 1:
            stages_by_group[", ".join(names)].append(stage)
    sentences = (
        f"Computed once for {group}: {', '.join(stages)}."
        for group, stages in stages_by_group.items()
    )
    return " ".join(sentences) or "The models share no computation."


def log_shared_stages(models: "Mapping[str, Model]", settings: PipelineSettings) -> None:
    """Log the line of `format_shared_stages`, if there are several models."""
    if len(models) > 1:
        log.info("%s", format_shared_stages(models, settings))
