"""The commands: arguments in, requests down, events out."""
