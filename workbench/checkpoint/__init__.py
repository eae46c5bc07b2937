"""Saves a run's state as arrays and JSON, and restores it."""
