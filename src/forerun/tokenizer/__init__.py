"""Text to token ids and back. Only some of a text may spell control tokens."""
