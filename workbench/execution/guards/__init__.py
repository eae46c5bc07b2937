"""Decides what may be captured, and detects when a captured program is stale."""
