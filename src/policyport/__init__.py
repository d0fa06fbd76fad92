"""Take reinforcement-learning policies to deployment: import, export, check, run and time them."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Both runtimes report usage to their makers unless told not to before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

if TYPE_CHECKING:
    from policyport.api.check import check_bundle as check_bundle
    from policyport.api.export import export_policy as export_policy
    from policyport.contract.errors import CheckFailed as CheckFailed
    from policyport.contract.errors import InputError as InputError
    from policyport.importers.detect import import_policy as import_policy
    from policyport.models.build import build_policy as build_policy
    from policyport.runtime.agent import Agent as Agent
    from policyport.runtime.backends import load_agent as load_agent
    from policyport.runtime.vector_env import VectorAgent as VectorAgent

# Loaded on first use, so that a program which only runs an ONNX file never imports torch.
_HOMES = {
    "Agent": "runtime.agent",
    "CheckFailed": "contract.errors",
    "InputError": "contract.errors",
    "VectorAgent": "runtime.vector_env",
    "build_policy": "models.build",
    "check_bundle": "api.check",
    "export_policy": "api.export",
    "import_policy": "importers.detect",
    "load_agent": "runtime.backends",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'policyport' has no attribute {name!r}")
    return getattr(import_module(f"policyport.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
