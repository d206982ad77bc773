"""One module for each `model_type`, named after it. A file here needs no entry anywhere else.

Each has `DEFAULTS`, which is what transformers assumes for keys that config.json leaves out,
`describe(config: Fields) -> ModelSpec`, and `GGUF`, the `Dialect` of its GGUF files.
"""
