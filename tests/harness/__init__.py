"""Compile a function for any back end and run the generated code, on the real device or on the CPU."""

from .errors import DeviceAssertion, Rejected
from .marks import full_but
from .plugin import disabled
from .target import TARGETS, Target, is_present

__all__ = ["TARGETS", "DeviceAssertion", "Rejected", "Target", "disabled", "full_but", "is_present"]
