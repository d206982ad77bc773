"""Logit filters and acceptance rules."""
