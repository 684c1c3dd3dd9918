"""Primitives, symbolic sizes and the passes over them."""
