"""An application in an environment where the example plugin is installed. It prints what it saw, as JSON."""

import json
import sys
from collections import Counter

import numpy as np

import gpuep

NAME = "ExampleKernelExecutionProvider"
model, feed, output = sys.argv[1], dict(np.load(sys.argv[2])), sys.argv[3]

(plugin,) = [each for each in gpuep.ExecutionProviderCatalog.get_default().find_all_providers() if each.name == NAME]
seen = {"certification": plugin.certification.name, "before": [plugin.ready_state.name, plugin.try_register()]}
seen["ensured"] = [plugin.ensure_ready_async().get().status.name, plugin.ready_state.name]
seen["available"] = [
    NAME in gpuep.get_available_providers(),
    plugin.try_register(),
    NAME in gpuep.get_available_providers(),
]

options = gpuep.SessionOptions()
options.set_provider_selection_policy(gpuep.OrtExecutionProviderDevicePolicy.PREFER_NPU)
seen["picked"] = gpuep.InferenceSession(model, options).get_providers()[0]

# No built-in policy puts OpenCL on a processor behind an NPU, so the application states its own.
options.set_provider_selection_policy_delegate(
    lambda devices, *_: [
        next(each for each in devices if each.ep_name == name) for name in (NAME, "OpenCLExecutionProvider")
    ]
)
session = gpuep.InferenceSession(model, options)
np.savez(output, *session.run(None, feed))
seen["nodes"] = Counter(placement.provider for placement in session.explain(feed).placements)
print(json.dumps(seen))
