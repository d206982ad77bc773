"""Drafters that read the target's hidden states: from their configs to what they compute."""
