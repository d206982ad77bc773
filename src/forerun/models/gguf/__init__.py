"""From the keys and tensor names of a GGUF file to the `ModelSpec` of its original."""
