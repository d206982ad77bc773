"""How much to draft: the most expected tokens a second, by what has been measured.

`planner.Policy` has two verbs. `plan` decides a round and changes nothing; `observe` learns from
one. The policy runs no model and no drafter, and knows drafters only by name.
"""
