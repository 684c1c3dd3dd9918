"""Greedy decoding with GPT-2. The KV cache never leaves the device.

optimum-cli export onnx --model openai-community/gpt2 --task text-generation-with-past gpt2
python examples/gpt2.py gpt2 "The best way to learn is"
"""

import sys
from pathlib import Path

import numpy as np

import gpuep


def generate(session, prompt, count):
    """Yields `count` token ids that follow the ids in `prompt`."""
    inputs = {signature.name: signature.shape for signature in session.get_inputs()}
    past = [name for name in inputs if name.startswith("past")]
    present = [signature.name for signature in session.get_outputs() if signature.name.startswith("present")]
    cache = [np.zeros((1, inputs[name][1], 0, inputs[name][3]), np.float32) for name in past]
    fresh, seen = list(prompt), 0
    for _ in range(count):
        total = seen + len(fresh)
        feed = {"input_ids": [fresh], "attention_mask": np.ones((1, total), np.int64)}
        if "position_ids" in inputs:
            feed["position_ids"] = np.arange(seen, total, dtype=np.int64)[None]
        logits, *cache = session.run_with_ort_values(["logits", *present], feed | dict(zip(past, cache, strict=True)))
        fresh, seen = [int(logits.numpy()[0, -1].argmax())], total
        yield fresh[0]


def main(folder, text):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    with gpuep.InferenceSession(Path(folder, "model.onnx")) as session:
        prompt = tokenizer.encode(text).ids
        print(tokenizer.decode([*prompt, *generate(session, prompt, 20)]))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
