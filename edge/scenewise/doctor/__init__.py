"""The checks of `scenewise doctor`.

A check is a function that returns a description of what it found. It raises CheckWarning for a
warning, and ScenewiseError for a failure. Either message includes the remedy.
"""

from scenewise.errors import ScenewiseError


class CheckWarning(ScenewiseError):
    """The checked component works, but with reduced speed or reliability."""
