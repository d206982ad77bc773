"""A model is a description: each file in `families` turns a config into a `ModelSpec`."""
