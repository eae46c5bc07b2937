"""A run's metrics, and their export."""
