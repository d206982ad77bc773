"""Chats: `template` writes one for the model, and `formats` and `parser` read its reply."""
