"""`forerun theory` and `forerun simulate`: what can be worked out without running a model."""
