"""Chooses attention's kernel."""

from __future__ import annotations

from .aten import backward, forward

__all__ = ["backward", "forward"]
