"""`forerun verify`: whether drafting leaves a model's output unchanged."""
