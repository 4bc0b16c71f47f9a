"""Writes into part of a tensor."""

from inductor_nt._patches import Patches


def install(patches: Patches) -> None:
    pass
