"""Where a run stands: its data, its model's spec and its progress. No weight is read here."""

import logging
from functools import partial
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from vidllm.config import Config
from vidllm.data.batching.sampler import GlobalBatchSampler
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.distributed.zero.config import with_user_file
from vidllm.distributed.zero.setup import check_machine
from vidllm.training.checkpoint.resume import find_saved_run, history_of, starting_point
from vidllm.training.evaluation_schedule import EvaluationSchedule
from vidllm.training.inputs import index_data
from vidllm.training.metrics.logger import recorded_metrics

log = logging.getLogger(__name__)


class Run:
    """One run, as a job finds it and moves it on. Making one, and every method, is collective."""

    def __init__(self, config: Config, heartbeat: Heartbeat) -> None:
        """Index the data, and find the checkpoint to resume from."""
        config, self.user_file = with_user_file(config)
        check_machine(config)
        heartbeat.transferring("looking for a checkpoint")
        saved = find_saved_run(config.output_dir)
        announce(heartbeat, "indexing the data", config.output_dir)
        self.data = index_data(config, saved.state if saved else None, history_of(config, saved))
        self.eval_dataset = self.data.splits.eval.dataset if self.data.splits.eval else None
        train = config.train
        self.sampler = GlobalBatchSampler(
            self.data.groups.parts, train.batch_size, config.seed, config.data.shuffle, train.steps, train.epochs
        )
        heartbeat.transferring("finding the models", Path(HF_HUB_CACHE))
        self.config, self.spec, self.state = starting_point(config, saved, self.sampler.steps, self.data)
        self.checkpoint = saved.folder if saved else None
        """The newest checkpoint."""
        read_last = partial(recorded_metrics, config.output_dir, self.state.step)
        self.metrics = collectives.run_on_rank0(read_last, "the last metrics") if saved else {}
        """The last step's line of metrics.jsonl."""
        self.evaluations = EvaluationSchedule(self.config, self.state, self.eval_dataset)

    def has_work(self) -> bool:
        """Say whether there are steps to take, or an evaluation to make up for."""
        return not self.is_finished or self.evaluations.is_due()

    @property
    def is_finished(self) -> bool:
        """Whether the run has taken its last step, or has ended early. Not collective."""
        best = self.evaluations.best
        return self.state.step >= self.state.steps or bool(best and best.has_lost_patience)


def announce(heartbeat: Heartbeat, activity: str, folder: Path) -> None:
    """Log a long activity, which counts as progress for as long as the folder or the Hub's cache grows."""
    heartbeat.transferring(activity, folder, Path(HF_HUB_CACHE))
    log.info(f"{activity[0].upper()}{activity[1:]}")
