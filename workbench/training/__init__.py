"""The stage pipeline, and the run that drives it."""
