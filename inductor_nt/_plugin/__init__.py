"""Switching the plugin on and off, and recording what it did."""
