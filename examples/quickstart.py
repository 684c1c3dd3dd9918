"""Find the sentence that answers a question, with MiniLM, on every device here. Downloads the model (90 MB) once."""

import statistics
import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import gpuep

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How can I make my neural network run faster?"
SENTENCES = [
    "The bakery on the corner sells warm bread.",
    "She runs five kilometres every morning.",
    "A graphics card speeds up deep learning models.",
    "Our office network was down all afternoon.",
]


def tokenize(texts):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
    }


def similarities(tokens, mask):
    """The cosine between the first text and each of the others, where a text is the sum of its tokens' vectors."""
    texts = (tokens * mask[..., None]).sum(axis=1)
    texts /= np.linalg.norm(texts, axis=1, keepdims=True)
    return texts[1:] @ texts[0]


def rank_sentences(model, feed, ep_device):
    start = time.perf_counter()
    options = gpuep.SessionOptions()
    options.add_provider_for_devices([ep_device], {})
    session = gpuep.InferenceSession(model, options)
    [tokens] = session.run(None, feed)
    first = time.perf_counter() - start

    warm = []
    for _ in range(20):
        start = time.perf_counter()
        session.run(None, feed)
        warm.append(time.perf_counter() - start)

    scores = similarities(tokens, feed["attention_mask"])
    for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
        print(f"  {score:6.3f}  {sentence}")
    print(f"  loading and first run {first:.1f} s, then {statistics.median(warm) * 1e3:.1f} ms a run")


def main():
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    feed = tokenize([QUESTION, *SENTENCES])
    print(f"Which sentence is closest to: {QUESTION}")
    status = 0
    for ep_device in gpuep.get_ep_devices():
        print(f"\n{ep_device.ep_name} on {ep_device.device}", flush=True)
        try:
            rank_sentences(model, feed, ep_device)
        except gpuep.GpuepError as error:
            print(f"  failed: {error}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
