"""The Llama family on our own CPU kernels."""
