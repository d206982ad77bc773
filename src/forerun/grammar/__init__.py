"""Replies that must fit a grammar: from a schema to the tokens that may come next."""
