"""The one decoding loop, with its policy, batch and prefix reuse."""
