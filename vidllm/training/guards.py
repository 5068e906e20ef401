"""Stop a run that has gone wrong. Every rank sees the same outcomes, so all stop together."""

import logging
import math
from collections.abc import Sequence

from pydantic import BaseModel

from vidllm.errors import pluralize
from vidllm.pipeline.rank_batch import RankBatchStats
from vidllm.pipeline.workers import Dropped

log = logging.getLogger(__name__)

# How unlikely the drops so far must be, if the true fraction were within the limit, to stop before all data are seen.
_P_VALUE = 1e-3
_WARNINGS = 3


class FailureCounters(BaseModel):
    """Counts dropped samples and non-finite steps, and says when there are too many.

    It is saved with each checkpoint, so the counts outlive a job. The fields are JSON keys of format 1.
    """

    drawn: int = 0
    drawn_before_stop: int = 0
    """Samples drawn up to the last stop for bad data. Only the later ones are judged."""
    dropped: set[str] = set()
    """Each bad sample once, however many epochs meet it."""
    further_dropped: int = 0
    """The bad records of those samples, beyond the first of each."""
    last_dropped: str = ""
    nonfinite: int = 0
    nonfinite_in_a_row: int = 0
    warned_of_length: bool = False
    warned_of_removal: bool = False
    warned_of_sharing: bool = False
    warned_of_shrinking: bool = False

    def note_dropped(
        self, drawn: int, dropped: Sequence[Sequence[Dropped]], size: int, limit: float, records_each: float = 1
    ) -> str | None:
        """Count a step's samples, out of a dataset of `size`. Return the reason to stop, if too many were dropped.

        `dropped` has the bad records of each sample that has some, and a sample has `records_each` on average.
        """
        self.drawn += drawn
        for first, *others in dropped:
            key = f"{first.location} {first.id}"
            if key not in self.dropped:
                if len(self.dropped) < _WARNINGS:
                    log.warning(
                        f"Dropped {first.location}: {first.reason} All such samples are listed in skipped.jsonl."
                    )
                self.dropped.add(key)
                self.further_dropped += len(others)
            self.last_dropped = f"{first.location}: {first.reason}"
        judged = self.drawn - self.drawn_before_stop
        seen = min(judged, size)
        bad_records = len(self.dropped) + self.further_dropped
        due = dropped or judged - drawn < size <= judged
        records = round(seen * records_each)
        bad_records = min(bad_records, records)  # A record of data that has moved comes under two places.
        # The questions on one bad video are one piece of evidence, but the limit is on the share of records.
        if due and bad_records > limit * records and too_many(len(self.dropped), seen, limit, all_seen=judged >= size):
            self.dropped.clear()  # The next job may find their files repaired.
            self.drawn_before_stop = self.drawn
            self.further_dropped = 0
            counted = pluralize(records, "sample") if records_each == 1 else f"about {pluralize(records, 'record')}"
            return (
                f"{bad_records:,} of {counted} were dropped, more than data.max_skipped ({limit:g}) allows. "
                f"The last was {self.last_dropped}\n"
                "See skipped.jsonl or run `vidllm check`. To continue this run, replace the media files or raise the "
                "limit. Changed annotations need a new run."
            )
        return None

    def note_gradient(self, step: int, norm: float | None, limit: int) -> str | None:
        """Count a step's gradient norm. Return the reason to stop, if too many in a row were not finite."""
        if norm is None:
            return None
        self.nonfinite_in_a_row = 0 if math.isfinite(norm) else self.nonfinite_in_a_row + 1
        if self.nonfinite_in_a_row:
            self.nonfinite += 1
            log.warning(f"Step {step} had non-finite gradients and was skipped ({self.nonfinite} so far).")
        if self.nonfinite_in_a_row >= limit:
            return (
                f"{pluralize(limit, 'step')} in a row had non-finite gradients (train.max_nonfinite). "
                "Lower train.lr, or use bf16 in place of fp16. The checkpoints are unharmed."
            )
        return None

    def warn_once(self, stats: Sequence[RankBatchStats], context: int | None) -> None:
        """Warn of each thing in a step's samples that the run has not warned of yet."""
        removal = next(filter(None, (rank.removed_text_warning for rank in stats)), "")
        unshared = next(filter(None, (rank.unshared_warning for rank in stats)), "")
        longest = max(rank.attention.longest_conversation for rank in stats)
        warnings = {
            "warned_of_removal": removal and f"{removal} `vidllm check` counts such samples.",
            "warned_of_sharing": unshared and f"{unshared} `vidllm check` tells what is saved in all.",
        }
        if any(rank.counts["shrunk"] for rank in stats):
            warnings["warned_of_shrinking"] = (
                "Some samples lose frames or resolution to fit into data.max_sample_tokens. `shrunk` in the metrics "
                "counts them, and so does `vidllm check`."
            )
        if context and longest > context:
            warnings["warned_of_length"] = (
                f"A sample has {longest:,} tokens, but the LLM's context is {context:,}. Extend it in model.llm_config "
                "(rope_scaling, max_position_embeddings), or lower data.max_sample_tokens."
            )
        for flag, warning in warnings.items():
            if warning and not getattr(self, flag):
                setattr(self, flag, True)
                log.warning(warning)


def too_many(bad: int, seen: int, limit: float, all_seen: bool) -> bool:
    """Say whether the fraction of bad samples is surely past the limit. One alone never is, unless the limit is 0."""
    if bad <= limit * seen or (bad == 1 and limit > 0 and not (all_seen and seen == 1)):
        return False
    if all_seen or limit == 0:
        return True
    # Chernoff's bound on the chance of drawing so many.
    fraction = min(bad / seen, 1 - 1e-12)
    divergence = fraction * math.log(fraction / limit) + (1 - fraction) * math.log((1 - fraction) / (1 - limit))
    return math.exp(-seen * divergence) < _P_VALUE
