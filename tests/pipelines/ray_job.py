"""The Ray job of test_ray.py. It starts Ray only if loopback is the only network interface."""

import fcntl
import json
import os
import signal
import socket
import struct
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from examples.ray_embeddings import embed
from tests.selection.helpers import parse

ROWS, WORDS = 240, 20
TABLE = np.random.default_rng(0).standard_normal((WORDS, 8), np.float32)


def words_of(row):
    return [(row + step) % WORDS for step in range(1 + row % 5)]


def raise_loopback():
    """What `ip link set lo up` does."""
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


class Saboteur:
    """A tokenizer that notes each actor's GPU, and kills the first actor that meets row 100."""

    def __init__(self, folder):
        self.folder = folder
        self.tokenizer = Tokenizer(models.WordLevel({f"w{word}": word for word in range(WORDS)}, "w0"))
        self.tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()

    def enable_padding(self):
        self.tokenizer.enable_padding()

    def encode_batch(self, texts):
        (self.folder / f"actor-{os.getpid()}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        if any(text.endswith("#100") for text in texts) and not (self.folder / "killed").exists():
            (self.folder / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return self.tokenizer.encode_batch([text.partition("#")[0] for text in texts])


def main(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray may run only in a namespace of its own."
    raise_loopback()
    import ray

    # The GPUs exist only in Ray's books, which is enough to show how actors are placed.
    ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=2,
        num_gpus=2,
        object_store_memory=80 * 2**20,
        _node_ip_address="127.0.0.1",
    )
    ray.data.DataContext.get_current().enable_progress_bars = False
    inputs = "int64[n, t] input_ids, int64[n, t] attention_mask, int64[n, t] token_type_ids"
    body = "last_hidden_state = Gather(table, input_ids)"
    model = parse(f"embed ({inputs}) => (float[n, t, 8] last_hidden_state) {{ {body} }}", table=TABLE)
    rows = [{"row": row, "text": " ".join(f"w{word}" for word in words_of(row)) + f"#{row}"} for row in range(ROWS)]
    dataset = ray.data.from_items(rows, override_num_blocks=12)
    from tests.pipelines import ray_job  # Actors find the class under this name.

    tokenizer = ray_job.Saboteur(folder)
    job = embed(dataset, model.SerializeToString(), tokenizer, batch_size=10, providers=["CPUExecutionProvider"])
    results = [[int(row["row"]), row["embedding"].tolist()] for row in job.take_all()]
    (folder / "results.json").write_text(json.dumps(results))
    ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
