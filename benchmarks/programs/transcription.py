"""optimum transcribes. The arguments are Whisper, the results of speech.py, and a file for the results."""

import sys

import numpy as np
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from transformers import AutoProcessor

folder, speech, output = sys.argv[1:]
audio = np.load(speech)["audio"]
resampled = np.interp(np.arange(0, len(audio), 22050 / 16000), np.arange(len(audio)), audio)
processor = AutoProcessor.from_pretrained(folder)
features = processor(resampled, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
tokens = ORTModelForSpeechSeq2Seq.from_pretrained(folder).generate(**features, language="en", max_new_tokens=24)
np.savez(output, text=processor.batch_decode(tokens, skip_special_tokens=True))
