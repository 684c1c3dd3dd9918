"""Flat plans, their memory and the state of a run."""
