"""One module for each `model_type`, named after it. A file here needs no entry anywhere else.

Each has `DEFAULTS`, which is what transformers assumes for keys that config.json leaves out,
`describe(config: Fields) -> ModelSpec`, and `GGUF`, the `Dialect` of its GGUF files. One
that heeds `quantization_config` or `per_layer_config` lists the methods that it takes in
`QUANTIZATIONS`, or the keys in `PER_LAYER`.
"""
