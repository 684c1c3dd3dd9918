"""The gpuep command."""
