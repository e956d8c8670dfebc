"""Plugin execution providers: packages whose library must be registered with ONNX Runtime."""

import importlib
import logging
import pkgutil
import re
from functools import cache

import onnxruntime

log = logging.getLogger(__name__)

# ONNX Runtime's packaging guide names them onnxruntime-ep-NAME. Qualcomm's predates that guide.
_PLUGIN_MODULE = re.compile(r"onnxruntime_(ep_\w+|qnn)")


@cache
def register_plugins() -> tuple[str, ...]:
    """Register every installed plugin, once per process, and return the providers' full names."""
    all_names = []
    for module_name in sorted({module.name for module in pkgutil.iter_modules()}):
        if not _PLUGIN_MODULE.fullmatch(module_name):
            continue
        try:
            plugin = importlib.import_module(module_name)
            provider_names = plugin.get_ep_names()
            onnxruntime.register_execution_provider_library(
                provider_names[0], plugin.get_library_path()
            )
        except Exception as error:  # one broken plugin must not hide the others
            log.warning(
                "Cannot register %s with ONNX Runtime %s: %s. Check the versions that it requires.",
                module_name,
                onnxruntime.__version__,
                str(error).strip().rstrip("."),
            )
        else:
            all_names += provider_names
    return tuple(all_names)
