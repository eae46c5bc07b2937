"""Converts the trees of earlier checkpoint versions. These modules import no class of the library."""
