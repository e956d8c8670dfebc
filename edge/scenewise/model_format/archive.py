"""The model file: a zip of JSON, NumPy and ONNX members. docs/model-file.md specifies it."""

import hashlib
import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scenewise.common.atomic_write import FileType
from scenewise.errors import ScenewiseError
from scenewise.model_format.manifest import FORMAT_VERSION, Manifest

MAX_BYTES = 2**30
MANIFEST_NAME = "manifest.json"


@dataclass
class ModelFile:
    """The content of a model file. `arrays` are stored as NAME.npy and `graphs` as NAME.onnx."""

    manifest: Manifest
    arrays: dict[str, NDArray]
    graphs: dict[str, bytes]
    id: str = ""  # the start of the SHA-256 of the bytes that were read

    def to_bytes(self) -> bytes:
        """Return the zip archive. Equal content always gives equal bytes."""
        manifest_text = json.dumps(self.manifest.to_json(), indent=1, allow_nan=False)
        members = {MANIFEST_NAME: manifest_text.encode()}
        for name, array in self.arrays.items():
            np.save(buffer := io.BytesIO(), array, allow_pickle=False)
            members[f"{name}.npy"] = buffer.getvalue()
        members |= {f"{name}.onnx": graph for name, graph in self.graphs.items()}
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()

    @classmethod
    def read(cls, path: str | Path) -> "ModelFile":
        """Return the content of the file at `path`, without building or testing the model."""
        try:
            if Path(path).stat().st_size > MAX_BYTES or not Path(path).is_file():
                raise ScenewiseError(
                    f"{path} is not a model: expected a regular file under 1 GiB. Check the path."
                )
            data = Path(path).read_bytes()
        except OSError as error:
            raise ScenewiseError(
                f"Cannot read the model {path}: {error.strerror}. "
                "Check the path, or make a model with `scenewise train`."
            ) from None
        try:
            return cls._parse_archive(data, path)
        except ScenewiseError:
            raise
        except Exception as error:  # zipfile, zlib, json and numpy have no common error type
            raise build_corruption_error(path, error) from None

    @classmethod
    def _parse_archive(cls, data: bytes, path: str | Path) -> "ModelFile":
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError("its uncompressed size exceeds 1 GiB")
            members = {name: archive.read(name) for name in archive.namelist()}
        values = json.loads(members[MANIFEST_NAME])
        if values["format_version"] > FORMAT_VERSION:
            raise ScenewiseError(
                f"{path} has format {values['format_version']}, and this scenewise reads up to "
                f"{FORMAT_VERSION}. Upgrade scenewise on this machine."
            )
        file = cls(Manifest.from_json(values), {}, {}, hashlib.sha256(data).hexdigest()[:8])
        for name, member in members.items():
            stem, _, suffix = name.rpartition(".")
            if suffix == "npy":
                file.arrays[stem] = np.load(io.BytesIO(member), allow_pickle=False)
            elif suffix == "onnx":
                file.graphs[stem] = member
        return file


def _is_model_file(path: Path) -> bool:
    """Return whether `path` is a model of any format, including a later one.

    The keys are checked because other programs' archives also contain a manifest.json.
    """
    try:
        with zipfile.ZipFile(path) as archive, archive.open(MANIFEST_NAME) as manifest:
            keys = json.loads(manifest.read(MAX_BYTES)).keys()
    except Exception:  # zipfile, zlib and json have no common error type
        return False
    return keys >= {"format_version", "classes", "recipe"}


MODEL_FILE_TYPE = FileType("a scenewise model", _is_model_file)


def build_corruption_error(path: str | Path, cause: Exception) -> ScenewiseError:
    """Return the user-facing error for a model file that raised `cause` while it was loaded."""
    reason = f"it lacks {cause}" if isinstance(cause, KeyError) else cause
    return ScenewiseError(
        f"{path} is damaged or is not a scenewise model ({reason}). Copy it again, or retrain."
    )
