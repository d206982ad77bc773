"""Drafters propose tokens. They never decide what is emitted."""
