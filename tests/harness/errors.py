"""The two ways in which emulated code fails."""


class Rejected(AssertionError):
    """The device could not build this code, or its behaviour there would be undefined.

    Not a RuntimeError, so that a test which expects a clean error does not pass on a stray memory access.
    """


class DeviceAssertion(RuntimeError):
    """A kernel's own assertion failed."""
