"""Discovery of physical devices."""
