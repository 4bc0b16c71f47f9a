"""Inductor's IR, as our lowerings use it."""
