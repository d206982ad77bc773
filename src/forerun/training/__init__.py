"""Train a drafter on the target's replies: a distilled draft model, or Medusa heads."""
