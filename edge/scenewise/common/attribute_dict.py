"""A JSON object that can also be read like a Python object."""

from typing import Any


class AttributeDict(dict):
    """A dict whose keys are also readable as attributes."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]
