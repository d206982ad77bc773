"""Measurements and checks that show what speculation gains, and that it changes nothing."""
