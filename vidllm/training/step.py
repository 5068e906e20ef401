"""One update, with every collective in plain sight."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from vidllm.config import Config
from vidllm.data.batching.packing import collate, dummy_micro_batch, pack
from vidllm.data.batching.workers import Dropped, PendingBatch
from vidllm.data.processing.prompt_check import removal_warning
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.distributed.zero.engine import Engine
from vidllm.model.connectors.chunked import connector_calls
from vidllm.model.video_llm import VideoLLM
from vidllm.training.lookahead import Lookahead
from vidllm.types import MicroBatch
from vidllm.vision.streaming import StreamingEncoder


@dataclass(frozen=True)
class RankBatchStats:
    """What one rank brings to an update."""

    rows: int
    connector_calls: int
    labelled: int
    lengths: list[int]
    frames: int
    dropped: list[Dropped]
    data_wait: float
    removal: str = ""
    """A warning, if the chat template removes text from one of the samples."""


@dataclass(frozen=True)
class StepResult:
    """The same on every rank. With no usable sample there is no loss and no norm."""

    loss: float | None
    grad_norm: float | None
    shares: list[RankBatchStats]
    router_loss: float | None = None
    """The mean over the samples, before its coefficient. None unless train.router_aux_loss is set."""


@dataclass(frozen=True)
class Updater:
    config: Config
    encoder: StreamingEncoder
    lookahead: Lookahead
    model: VideoLLM
    engine: Engine
    heartbeat: Heartbeat

    def __call__(self, step: int, batch: PendingBatch, rates: Mapping[str, float]) -> StepResult:
        """Collective. Train on this rank's batch; the loss is the mean over all ranks' labelled tokens."""
        set_activity = self.heartbeat.set_activity
        rows, own = self._rows(step, batch)
        set_activity(f"update {step}: agreeing on its rows", batch.samples)
        shares = collectives.all_gather_object(own, f"the rows of update {step}")
        count, calls = max(share.rows for share in shares), max(share.connector_calls for share in shares)
        labelled = sum(share.labelled for share in shares)
        if not labelled:
            return StepResult(None, None, shares)

        # Dropout then depends on no history, so a resumed run draws what the unbroken one would have.
        torch.manual_seed(hash((self.config.seed, step, collectives.rank())))
        self.engine.begin(rates)
        losses, router_losses = [], []
        samples = sum(len(share.lengths) for share in shares)
        for number, row in enumerate(rows + [dummy_micro_batch(self.model.layout)] * (count - len(rows)), 1):
            where = f"row {number} of {count}, {len(row.ids):,} tokens"
            set_activity(f"update {step}: forward, {where}", row.samples)
            features = self.lookahead.features(row)
            token_losses, router_loss = self._forward(row, features, calls)
            loss = token_losses.sum() / labelled
            losses.append(loss.detach())
            if router_loss is not None:
                router_losses.append(router_loss.detach())
                loss = loss + (self.config.train.router_aux_loss or 0) * router_loss / samples
            set_activity(f"update {step}: backward, {where}", row.samples)
            self.engine.backward(loss, last=number == count)
            self.encoder.backward(features, *row.frames)
            # Else they would stay through the next row's tower and the optimizer's step.
            del features, loss, token_losses, router_loss

        set_activity(f"update {step}: optimizer step", batch.samples)
        with self.lookahead.encoding(self._rows_if_decoded(batch.following)):
            grad_norm, own_loss = self.engine.step(), torch.stack(losses).sum().item()
        balance = collectives.total(torch.stack(router_losses).sum().item()) / samples if router_losses else None
        return StepResult(collectives.total(own_loss), grad_norm, shares, balance)

    def idle(self) -> None:
        """Collective. Give every parameter a gradient of zero."""
        self.engine.backward(self.engine(dummy_micro_batch(self.model.layout), self.encoder(), 1).sum(), last=True)

    def _forward(self, row: MicroBatch, features: torch.Tensor, calls: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self.config.train.router_aux_loss:
            return self.engine(row, features, calls, with_router_loss=True)
        return self.engine(row, features, calls), None

    def _rows_if_decoded(self, batch: PendingBatch | None) -> list[MicroBatch]:
        if batch is None or not batch.is_ready():
            return []
        examples, planned, _ = batch.wait()
        return [collate(group) for group in pack(examples, self.model.max_tokens, planned)]

    def _rows(self, step: int, batch: PendingBatch) -> tuple[list[MicroBatch], RankBatchStats]:
        began = time.perf_counter()
        examples, planned, dropped = batch.wait(
            lambda sample: self.heartbeat.set_activity(f"update {step}: decoding", [sample], shared=False)
        )
        waited = batch.waited + time.perf_counter() - began
        groups = pack(examples, self.model.max_tokens, planned)
        rows = [collate(group) for group in groups]
        return rows, RankBatchStats(
            rows=len(rows),
            connector_calls=max((connector_calls(row, self.config.video.connector_frames) for row in rows), default=1),
            labelled=sum(example.labelled for example in examples),
            lengths=[len(example.ids) for example in examples],
            frames=sum(len(frames) for row in rows for frames in row.frames),
            dropped=dropped,
            data_wait=waited,
            removal=next((removal_warning(e.sample.location, e.removed) for e in examples if e.removed), ""),
        )
