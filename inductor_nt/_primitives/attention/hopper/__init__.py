"""Attention on Hopper's copy engine and asynchronous matrix units, for large calls with no mods."""
