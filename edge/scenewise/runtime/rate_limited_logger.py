"""Prevents a warning that recurs with every frame from flooding the log."""

import logging

from scenewise.common.sanitization import escape_unprintable

log = logging.getLogger(__name__)

_MIN_INTERVAL_NS = 5_000_000_000


class RateLimitedLogger:
    def __init__(self) -> None:
        self._next_log_ns: dict[str, int] = {}  # by category

    def warn(self, category: str, message: str, now_ns: int) -> None:
        """Log `message`, unless one of the same `category` was logged in the last five seconds."""
        if now_ns >= self._next_log_ns.get(category, 0):
            self._next_log_ns[category] = now_ns + _MIN_INTERVAL_NS
            log.warning("%s", escape_unprintable(message))
