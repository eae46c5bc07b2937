"""Runs an agent's computations: eagerly, or by replaying a captured program."""
