"""Parses the choice of ONNX Runtime execution provider, and selects its int8 or float graph."""

import re
from dataclasses import dataclass, field

import onnxruntime

from scenewise.backends.provider_plugins import register_plugins
from scenewise.errors import ScenewiseError, format_suggestion

PROVIDER_SUFFIX = "ExecutionProvider"
_DEFAULT_OPTIONS = {"OpenVINO": {"num_of_threads": "1"}}  # more threads busy-wait between frames
# These fuse QuantizeLinear and DequantizeLinear around uint8 convolutions. CUDA does not, and
# TensorRT accepts only symmetric int8. Only the CPU provider has DynamicQuantizeLinear.
_STATIC_INT8_PROVIDERS = frozenset({"ACL", "OpenVINO", "QNN", "VitisAI", "VSINPU", "Xnnpack"})
_GRAPH_CHOICES = ("int8", "float")
# Read on import, because registering a plugin extends ONNX Runtime's list.
_BUILT_IN_PROVIDERS = tuple(onnxruntime.get_available_providers())


class ProviderError(ScenewiseError):
    """A failure that is caused by the execution provider, not by the model."""


@dataclass(frozen=True)
class Provider:
    """An execution provider and its options.

    The default, which is the CPU provider on a model's primary graphs, is represented by None.
    """

    name: str  # without PROVIDER_SUFFIX
    options: tuple[tuple[str, str], ...] = ()
    graph: str | None = None  # one of _GRAPH_CHOICES, or None to select it automatically
    is_plugin: bool = False
    in_subprocess: bool = field(default=False, compare=False, repr=False)

    @classmethod
    def parse(cls, text: str | None) -> "Provider | None":
        """Parse NAME[,KEY=VALUE]..., where NAME is case-insensitive. The default gives None."""
        if text is None:
            return None
        # Split only before a key, because a value may be JSON that contains commas.
        requested_name, *pairs = re.split(r",\s*(?=\w+=)", text.strip())
        if "," in requested_name or "=" in requested_name:
            raise ProviderError(
                f"Cannot parse the provider {text!r}. Give one name, and then any options as "
                "KEY=VALUE, as in cuda,device_id=0."
            )
        name, is_plugin = _find_provider(requested_name)
        options = _DEFAULT_OPTIONS.get(name, {}) | dict(pair.split("=", 1) for pair in pairs)
        if (graph := options.pop("graph", None)) not in (None, *_GRAPH_CHOICES):
            hint = format_suggestion("", _GRAPH_CHOICES)
            raise ProviderError(f"The provider option `graph` cannot be {graph!r}. {hint}")
        if name == "CPU":
            if options:
                raise ProviderError(
                    f"The CPU provider has no option {next(iter(options))!r}. Remove it."
                )
            return FLOAT_ON_CPU if graph == "float" else None
        return cls(name, tuple(sorted(options.items())), graph, is_plugin)

    def prefers_float(self, is_static_int8: bool) -> bool:
        """Return whether to run a network's float graph instead of its int8 graph."""
        if self.graph:
            return self.graph == "float"
        return not (is_static_int8 and self.name in _STATIC_INT8_PROVIDERS)


FLOAT_ON_CPU = Provider("CPU", graph="float")


def _find_provider(requested_name: str) -> tuple[str, bool]:
    """Return the provider's canonical name, and whether it is a plugin.

    Plugins are loaded only if no built-in provider matches.
    """
    folded_name = requested_name.casefold().removesuffix(PROVIDER_SUFFIX.casefold())
    installed_names = []
    for is_plugin in (False, True):
        for full_name in register_plugins() if is_plugin else _BUILT_IN_PROVIDERS:
            installed_names.append(name := full_name.removesuffix(PROVIDER_SUFFIX))
            if name.casefold() == folded_name:
                return name, is_plugin
    raise ProviderError(
        f"The installed ONNX Runtime has no provider {requested_name!r}. "
        f"{format_suggestion(folded_name, installed_names)} For another, install its plugin, such "
        "as onnxruntime-ep-openvino, or replace the package onnxruntime with onnxruntime-gpu."
    )
