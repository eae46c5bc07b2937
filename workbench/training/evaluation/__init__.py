"""Plays greedy episodes, to score or to record them."""
