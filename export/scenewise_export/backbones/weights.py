"""Pretrained weights, in the package or on the Hugging Face hub, with their checksums."""

import hashlib
import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from numpy.typing import NDArray

from scenewise.errors import ScenewiseError

log = logging.getLogger(__name__)
_HUB_FILE = "model.safetensors"
# MobileNetV3 and DINOv2 were trained on pixels that were normalized with these.
IMAGENET_MEAN = 255 * np.array([0.485, 0.456, 0.406])
IMAGENET_STD = 255 * np.array([0.229, 0.224, 0.225])

Tensors = dict[str, NDArray]


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A safetensors file with a pinned checksum."""

    sha256: str
    licence: str = "Apache-2.0"

    @property
    def source(self) -> str:
        """The name or URL that identifies the weights."""
        raise NotImplementedError

    @property
    def origin(self) -> dict[str, str]:
        """The `pretrained` entry of a model's manifest."""
        return {"source": self.source, "licence": self.licence, "sha256": self.sha256}

    def fetch_file(self) -> Path:
        """Return the path of a local copy whose checksum is `sha256`."""
        raise NotImplementedError

    def load_tensors(self) -> Tensors:
        """Return the file's tensors by name."""
        return safetensors.numpy.load_file(self.fetch_file())

    def _has_checksum(self, path: Path) -> bool:
        return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == self.sha256


@dataclass(frozen=True)
class BundledWeights(Weights):
    """Weights that are installed with this package."""

    path: Path

    @property
    def source(self) -> str:
        return self.path.stem

    def fetch_file(self) -> Path:
        if not self._has_checksum(self.path):
            raise ScenewiseError(
                f"{self.path} is missing or does not have the pinned checksum. Reinstall scenewise."
            )
        return self.path


@dataclass(frozen=True)
class HubWeights(Weights):
    """Weights on the Hugging Face hub. They are downloaded unless its cache has an intact copy."""

    repository: str
    revision: str

    @property
    def source(self) -> str:
        return f"https://huggingface.co/{self.repository}"

    def fetch_file(self) -> Path:
        # A copy under the main branch is also accepted, if it has the pinned checksum.
        find_cached = partial(try_to_load_from_cache, self.repository, _HUB_FILE)
        cached_path = find_cached(revision=self.revision) or find_cached()
        if isinstance(cached_path, str) and self._has_checksum(Path(cached_path)):
            return Path(cached_path)
        log.info("Downloading %s from the Hugging Face hub", self.repository)
        try:
            path = hf_hub_download(
                self.repository, _HUB_FILE, revision=self.revision, force_download=bool(cached_path)
            )
        except Exception as error:  # the hub's client raises the exceptions of its HTTP library
            state = "corrupted" if isinstance(cached_path, str) else "not on this machine"
            raise ScenewiseError(
                f"The weights {self.repository} are {state} and could not be downloaded "
                f"({type(error).__name__}). Run `scenewise fetch` where there is internet, with "
                "HF_HOME set to a directory that both machines see; or use `--method hybrid` "
                "without --unlabelled, which needs no download."
            ) from error
        if not self._has_checksum(Path(path)):
            raise ScenewiseError(
                f"{path} does not have the pinned checksum. Run `scenewise fetch` again on a "
                "network that you trust."
            )
        return Path(path)
