"""From what a caller sends to the token ids and the sampler that the engine runs."""
