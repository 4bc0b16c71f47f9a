"""Rewrites of FX graphs."""
