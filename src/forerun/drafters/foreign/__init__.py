"""Drafting with a model that has another tokenizer (Timor et al. 2025, arXiv 2502.05202).

Text crosses as bytes. `transcript` keeps the draft model's view of it, `tree` turns what that
model would write into the target's tokens, and `drafter` joins them.
"""
