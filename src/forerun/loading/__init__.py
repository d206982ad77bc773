"""From settings to a running engine: which back end runs the target, and which drafters help it."""
