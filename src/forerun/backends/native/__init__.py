"""Any `ModelSpec`, on our own CPU kernels."""
