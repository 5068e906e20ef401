"""Check that all ranks see the same run folder."""

import time
import uuid

from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.errors import VidllmError, format_list

_SHARING_SECONDS = 10  # Network file systems show a new file late.


def check_shared_folder(heartbeat: Heartbeat) -> str:
    """Collective. Check that every rank sees the run's folder, and learn whose locks show. Return a job id."""
    heartbeat.publish(flush=True)
    statuses = collectives.all_gather_object(
        (heartbeat.status.host, heartbeat.status.pid, uuid.uuid4().hex[:8]), "meeting"
    )
    deadline = time.monotonic() + _SHARING_SECONDS

    def sees_rank_0() -> bool:
        first = heartbeat.read(0)
        return (first.host, first.pid) == statuses[0][:2]

    while not sees_rank_0() and time.monotonic() < deadline:
        time.sleep(0.2)
    # Every rank is alive now, so a lock that does not show as held will never tell of a death.
    following = (collectives.rank() + 1) % len(statuses)
    nearby = [rank for rank, (host, *_) in enumerate(statuses) if host == heartbeat.status.host or rank == following]
    held = {rank for rank in nearby if heartbeat.is_locked(rank)}
    seen = collectives.all_gather_object((sees_rank_0(), following in held), "sharing a folder")
    if apart := [rank for rank, (sees, _) in enumerate(seen) if not sees]:
        raise VidllmError(
            f"Rank {format_list(apart)} does not see what rank 0 writes to output_dir. "
            "Put it on a file system that all machines share."
        )
    heartbeat.lock_shows_life = range(len(statuses)) if all(sees_lock for _, sees_lock in seen) else held
    return statuses[0][2]
