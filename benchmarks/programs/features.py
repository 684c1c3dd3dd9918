"""optimum encodes sentences. The arguments are a repository with MiniLM and a file for the results."""

import sys

import numpy as np
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer

repository, output = sys.argv[1:]
texts = AutoTokenizer.from_pretrained(repository)(
    ["A cat sleeps.", "Rates rose again."], padding=True, return_tensors="pt"
)
model = ORTModelForFeatureExtraction.from_pretrained(repository, subfolder="onnx", file_name="model.onnx")
np.savez(output, states=model(**texts).last_hidden_state)
