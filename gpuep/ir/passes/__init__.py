"""Rewrites of the primitive graph, one a file. They recognise structure and keep sizes symbolic."""
