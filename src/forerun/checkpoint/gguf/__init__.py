"""GGUF files: one model, with its config and tokenizer, as llama.cpp stores it."""
