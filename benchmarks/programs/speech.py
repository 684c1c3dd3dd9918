"""piper-tts speaks. The arguments are a voice and a file for the results."""

import sys

import numpy as np
from piper import PiperVoice, SynthesisConfig

voice, output = sys.argv[1:]
text = "The train leaves at nine. Please bring a warm coat and your ticket."
chunks = PiperVoice.load(voice).synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
np.savez(output, audio=np.concatenate([chunk.audio_float_array for chunk in chunks]))
