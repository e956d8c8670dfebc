"""The settings of one camera's pipeline."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from scenewise.common.config_parser import check_range
from scenewise.imaging.view import Region
from scenewise.quality.freeze_detector import FROZEN_AFTER_S
from scenewise.transport import TIMEOUT_S

if TYPE_CHECKING:
    from scenewise.inference.model import Model

log = logging.getLogger(__name__)

NETWORK_RATE = 1.5  # keyframes per second in a static scene
NETWORK_DELAY_S = 0.05  # the duration of a forward pass that a replay assumes


@dataclass(frozen=True)
class PipelineSettings:
    rotate: int | None = None  # these two override each model's view
    region: Region | None = None
    # 0 runs the networks on every frame. None uses keyframes only for a large network.
    network_rate: float | None = None
    network_delay_s: float = NETWORK_DELAY_S
    timeout_s: float = TIMEOUT_S
    frozen_after_s: float = FROZEN_AFTER_S

    def __post_init__(self) -> None:
        check_range("network_rate", self.network_rate or 0, 0, 1000)
        check_range("--network-delay", self.network_delay_s, 0, 3600)

    def uses_keyframes(self, model: "Model") -> bool:
        """Return whether the networks of `model` run only on keyframes."""
        if self.network_rate is None:
            return model.has_large_network
        return bool(self.network_rate and model.plan.network_steps)

    def log_replay_delay(self, models: "Iterable[Model]") -> float | None:
        """Log and return `network_delay_s` if any model uses keyframes. Otherwise return None."""
        if not any(map(self.uses_keyframes, models)):
            return None
        log.info(
            "Videos are replayed with keyframe inference, as on a board whose networks take %g s "
            "a pass. --network-delay sets that time.",
            self.network_delay_s,
        )
        return self.network_delay_s
