"""Creates a session on an execution provider, without ONNX Runtime's silent fallback to the CPU."""

import hashlib
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime

from scenewise.backends.execution_provider import PROVIDER_SUFFIX, Provider, ProviderError
from scenewise.backends.onnx_session import create_session_options, get_dtype
from scenewise.backends.provider_plugins import register_plugins
from scenewise.common.cache_directory import get_cache_directory

log = logging.getLogger(__name__)

_CPU_PROVIDER = "CPU" + PROVIDER_SUFFIX

# File contents by name. The first is the ONNX graph to run, and the others hold its external data.
GraphFiles = Mapping[str, bytes]


def create_session(provider: Provider, files: GraphFiles) -> onnxruntime.InferenceSession:
    """Return a session that runs on `provider`, as verified by a profiled test run.

    Raise ProviderError if the provider does not start, or if it runs none of the graph's nodes.
    """
    full_name = provider.name + PROVIDER_SUFFIX
    try:
        with tempfile.TemporaryDirectory() as directory:
            for name, content in files.items():
                Path(directory, name).write_bytes(content)
            options = create_session_options()
            options.enable_profiling, options.profile_file_prefix = True, f"{directory}/profile"
            providers = _select_provider(provider, get_provider_options(provider, files), options)
            session = onnxruntime.InferenceSession(
                Path(directory, next(iter(files))), options, providers, enable_fallback=False
            )
            session.disable_fallback()  # older releases ignore that argument
            node_counts = _count_nodes_by_provider(session)
        if full_name not in session.get_providers():
            raise RuntimeError("ONNX Runtime has logged the cause above")
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        raise ProviderError(
            f"The provider {provider.name} did not start: {str(error).strip().rstrip('.')}. "
            "Check its options, device and libraries, or leave the provider out."
        ) from None
    if not node_counts[full_name]:
        raise ProviderError(
            f"The provider {provider.name} runs no part of this network. If it reports an error "
            "above, fix that. Otherwise choose another, or leave the provider out."
        )
    if node_counts[_CPU_PROVIDER] and full_name != _CPU_PROVIDER:
        log.warning(
            "%s runs only part of the network, and leaves %d of %d nodes to the CPU. "
            "Check with `scenewise bench` whether it is faster than the CPU alone.",
            provider.name,
            node_counts[_CPU_PROVIDER],
            node_counts.total(),
        )
    return session


def get_provider_options(provider: Provider, files: GraphFiles) -> dict[str, str]:
    """Return the user's options and, for TensorRT, those that cache its engines.

    TensorRT's provider names an engine after the graph's tensor names, but not its weights. So each
    combination of content, options and ONNX Runtime version gets its own cache directory.
    """
    options = dict(provider.options)
    if provider.name != "Tensorrt":
        return options
    if options.setdefault("trt_engine_cache_enable", "True").lower() in ("false", "0"):
        return options
    digest = hashlib.sha256(repr((provider.options, onnxruntime.__version__)).encode())
    for content in files.values():
        digest.update(content)
    root = options.get("trt_engine_cache_path") or get_cache_directory() / "tensorrt"
    directory = Path(root, digest.hexdigest()[:16])
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning(
            "Cannot create %s: %s. TensorRT will build its engine at every start. "
            "Set SCENEWISE_CACHE to a writable directory.",
            directory,
            error.strerror,
        )
        return options | {"trt_engine_cache_enable": "False"}
    return options | {"trt_engine_cache_path": str(directory)}


def _select_provider(
    provider: Provider, provider_options: dict[str, str], options: onnxruntime.SessionOptions
) -> list[tuple[str, dict[str, str]]] | None:
    """Return InferenceSession's `providers` argument. For a plugin, modify `options` instead."""
    full_name = provider.name + PROVIDER_SUFFIX
    if not provider.is_plugin:
        if provider.name in ("CUDA", "Tensorrt") and hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # finds CUDA and cuDNN where pip installs them
        return [(full_name, provider_options)]
    register_plugins()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == full_name]
    device_types = [device.device.type.name for device in devices]
    if not devices:
        raise RuntimeError("it finds no device")
    choice = provider_options.pop("device_type", device_types[0]).upper()
    if choice not in device_types:
        raise RuntimeError(f"device_type is {choice}, but it finds only {', '.join(device_types)}")
    options.add_provider_for_devices([devices[device_types.index(choice)]], provider_options)
    return None


def _count_nodes_by_provider(session: onnxruntime.InferenceSession) -> Counter[str]:
    """Run the profiling `session` once on zeros, and return each provider's node count.

    In most releases of ONNX Runtime, only a profile reveals which provider ran a node.
    """
    (input_,) = session.get_inputs()
    shape = [size if isinstance(size, int) else 1 for size in input_.shape]
    session.run(None, {input_.name: np.zeros(shape, get_dtype(input_.type))})
    events = json.loads(Path(session.end_profiling()).read_bytes())
    return Counter(filter(None, (event.get("args", {}).get("provider") for event in events)))
