"""Checkpoints on disk and on the hub: their files, configs and weights."""
