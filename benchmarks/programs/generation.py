"""optimum continues texts, with and without bound buffers. The arguments are GPT-2 and a file for the results."""

import sys

import numpy as np
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

folder, output = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left", pad_token="<|endoftext|>")
prompts = tokenizer(
    ["The capital of France is", "Once upon a time, in a small village,"], padding=True, return_tensors="pt"
)
model, results = ORTModelForCausalLM.from_pretrained(folder), {}
for name, model.use_io_binding in {"text": False, "bound": True}.items():
    results[name] = tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=8), skip_special_tokens=True)
np.savez(output, **results)
