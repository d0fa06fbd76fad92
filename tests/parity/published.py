"""Other people's trained policies, where a folder of them lies beside the checkout."""

import os
from pathlib import Path

FOLDER = Path(os.environ.get("POLICYPORT_POLICIES") or Path(__file__).resolve().parents[2] / "../shared/policies")
# Its policy class is another library's code, so it is refused.
_NOT_IMPORTABLE = {"sb3-ppo-custom-policy"}
# These runs saved no configuration.
_OPTIONS = {
    "rlgames-cartpole": {"activation": "relu"},
    "rslrl-anymal-c-mlp": {"activation": "elu"},
    "rslrl-g1-lstm": {"activation": "elu"},
}


def published_sources():
    """Each policy's name, its checkpoint or model file, and the options that it needs."""
    for folder in sorted(path for path in FOLDER.glob("*/") if path.name not in _NOT_IMPORTABLE):
        files = [path for path in folder.iterdir() if path.suffix in (".zip", ".pt", ".pth", ".onnx")]
        (source,) = [path for path in files if path.stem != "exported"]
        yield folder.name, source, _OPTIONS.get(folder.name, {})


def published_exports():
    """Each file that a policy's author exported, with its checkpoint and that one's options."""
    for _, source, options in published_sources():
        yield from ((file, source, options) for file in sorted(source.parent.glob("exported.*")))
