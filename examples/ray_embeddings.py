"""Embed each line of some text files with MiniLM, on every GPU of a Ray cluster.

python examples/ray_embeddings.py TEXT_FILE_OR_FOLDER OUTPUT_FOLDER [CPU_ACTORS]
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from gpuep.ray import predict

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def embed(dataset, model, tokenizer, batch_size=256, **settings):
    """Adds the column `embedding` to a dataset with the column `text`."""
    tokenizer.enable_padding()

    def prepare(batch):
        encodings = tokenizer.encode_batch(batch["text"].tolist())
        return {
            "input_ids": [encoding.ids for encoding in encodings],
            "attention_mask": [encoding.attention_mask for encoding in encodings],
            "token_type_ids": [encoding.type_ids for encoding in encodings],
        }

    def finish(outputs, feed):
        sums = (outputs["last_hidden_state"] * np.array(feed["attention_mask"], np.float32)[..., None]).sum(axis=1)
        return {"embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}

    return predict(dataset, model, batch_size=batch_size, prepare=prepare, finish=finish, **settings)


def main(source, destination, cpu_actors="0"):
    import ray
    from huggingface_hub import hf_hub_download

    # As bytes the model reaches machines that do not share this one's disk.
    model = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx")).read_bytes()
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    embed(ray.data.read_text(source), model, tokenizer, cpu_actors=int(cpu_actors)).write_parquet(destination)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
