"""fastembed embeds sentences. The arguments are a repository with MiniLM and a file for the results."""

import sys

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

repository, output = sys.argv[1:]
TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, ModelSource(hf=repository), 384, "onnx/model.onnx")
texts = ["A cat sleeps.", "The kitten is having a nap on the sofa.", "Interest rates rose again this quarter."]
np.savez(output, embeddings=list(TextEmbedding("minilm").embed(texts, batch_size=2)))
