"""The one decoding loop, with its batch and prefix reuse. It sees token ids, and no messages."""
