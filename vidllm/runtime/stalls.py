"""Decide whether a run has stalled."""

import time
from collections.abc import Callable

from vidllm.distributed.heartbeat import Heartbeat

REPORT_SECONDS = 2.0
"""How long the ranks get to say where they stand."""


class StallDetector:
    """Takes a run for stalled once no rank has made progress for nearly the heartbeat's timeout."""

    def __init__(
        self, heartbeat: Heartbeat, lead_of_others: Callable[[], float], clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`lead_of_others` gives how many seconds later than this rank any rank last made progress."""
        self._heartbeat = heartbeat
        self._lead_of_others = lead_of_others
        self._clock = clock
        self._looked_at_transfer = clock()
        self._was_overdue = False

    def has_stalled(self) -> bool:
        """Take one look. It takes two in a row, since one failed look at the other ranks' files proves nothing."""
        heartbeat = self._heartbeat
        now = self._clock()
        if heartbeat.transfer and now - self._looked_at_transfer > heartbeat.timeout / 8:
            self._looked_at_transfer = now
            if heartbeat.transfer.has_moved():
                heartbeat.moved = now
                heartbeat.publish(flush=True)
        # The report takes a moment, and the run must be over by the timeout.
        limit = heartbeat.timeout - min(2 * REPORT_SECONDS, heartbeat.timeout / 4)
        idle = now - heartbeat.moved
        was_overdue = self._was_overdue
        self._was_overdue = idle > limit and idle - self._lead_of_others() > limit
        return was_overdue and self._was_overdue
