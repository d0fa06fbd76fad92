"""An exported policy with its memory, on NumPy and ONNX Runtime alone (1.11 or later).

policy = Policy("bundle/policy.onnx")
action = policy.step({"obs": obs[None]})["action"][0]
policy.reset()  # when the episode ends
"""

import json
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Recent releases report usage unless this is set first.

import numpy as np
import onnxruntime


class Policy:
    def __init__(self, model_file, batch=1):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(str(model_file), options, providers=["CPUExecutionProvider"])
        self.spec = json.loads(self.session.get_modelmeta().custom_metadata_map["policyport.json"])
        self.ports = {port["name"]: port for port in self.spec["inputs"]}
        self.outputs = [port["name"] for port in self.spec["outputs"]]
        self.state = np.zeros((batch, *self.ports["state"]["shape"]), np.float32) if "state" in self.ports else None

    def step(self, inputs):
        """Takes every input port but `state`, each with the batch axis first. Returns the outputs by name."""
        feed = {name: np.asarray(value, self.ports[name]["dtype"]) for name, value in inputs.items()}
        if self.state is not None:
            feed["state"] = self.state
        values = self.session.run(self.outputs, feed)
        made = {name: values[index] for index, name in enumerate(self.outputs)}
        if self.state is not None:
            self.state = made["next_state"].copy()
        return made

    def reset(self, rows=slice(None)):
        """A row of zeros in `state` starts an episode."""
        if self.state is not None:
            self.state[rows] = 0
