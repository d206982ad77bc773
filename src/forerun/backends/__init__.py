"""Back ends run a model over a cache. `interface` is the contract that each one keeps."""
