"""Benchmarks, and the models that they share with the tests. Run one from the checkout: `python -m benchmarks.cpu`."""

import os

# Both report usage to their makers unless told otherwise before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
