"""While a call compiles: says so on a terminal, so that nobody thinks it hangs, and collects garbage less often."""

from __future__ import annotations

import gc
import sys
import threading

PATIENCE = 3.0  # Seconds.
# Compiling makes millions of objects that stay, and each full collection walks all of torch again.
_OBJECTS_PER_COLLECTION = 200_000
_local = threading.local()
_threshold_lock = threading.Lock()


class _Notice:
    """One line at most, once the compilations of a call have taken too long."""

    def __init__(self) -> None:
        self.timer: threading.Timer | None = None
        self.thresholds: tuple[int, int, int] | None = None

    def start(self) -> None:
        if self.thresholds is None and _threshold_lock.acquire(blocking=False):
            self.thresholds = gc.get_threshold()
            gc.set_threshold(self.thresholds[0] and max(self.thresholds[0], _OBJECTS_PER_COLLECTION))
        if self.timer is None and sys.stderr is not None and sys.stderr.isatty():
            line = (
                "inductor_nt.unpad: compiling the model. Later calls reuse this, and later runs start sooner."
            )
            self.timer = threading.Timer(PATIENCE, print, [line], {"file": sys.stderr, "flush": True})
            self.timer.daemon = True
            self.timer.start()


def call_began() -> _Notice | None:
    """Returns what `call_ended` takes."""
    outer, _local.notice = getattr(_local, "notice", None), _Notice()
    return outer


def call_ended(outer: _Notice | None) -> None:
    if _local.notice.timer:
        _local.notice.timer.cancel()
    if _local.notice.thresholds:
        gc.set_threshold(*_local.notice.thresholds)
        _threshold_lock.release()
    _local.notice = outer


def compiling() -> None:
    if notice := getattr(_local, "notice", None):
        notice.start()
