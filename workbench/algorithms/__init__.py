"""The registry of algorithms, with their pipelines, settings and presets."""
