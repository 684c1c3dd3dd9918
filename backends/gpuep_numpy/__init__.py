"""The numpy provider."""
