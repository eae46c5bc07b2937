"""Lowers the operators of one recorded call to instructions, and interprets those without torch's overhead."""
