"""InferenceSession and what it runs."""
