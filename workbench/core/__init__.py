"""Utilities shared by all packages: batches, returns, schedules and safe file formats."""
