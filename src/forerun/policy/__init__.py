"""How much to draft: the most expected tokens a second, by what has been measured.

A `Plan` decides one round and changes nothing, and `Policy.observe` then learns from that round.
Neither runs a model or a drafter. They know a drafter only by its name and its `Traits`.
"""
