"""Try a run's rewards on its records' own answers, for `vidllm check`."""

from vidllm.config.objectives import REWARD_SUFFIX
from vidllm.data.dataset import Dataset
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import VidllmError, pluralize
from vidllm.objectives.grpo.rewards import Rewards, mean_rewards
from vidllm.progress import progress_bar
from vidllm.scoring.answers import final_answer
from vidllm.types import Sample


def review_rewards(rewards: Rewards, chat: ChatFormat, dataset: Dataset) -> list[str]:
    """Return what the references earn. Raise a `VidllmError` if most earn no more than an empty answer."""
    earned = []
    unpaid: list[Sample] = []
    for sample in progress_bar(dataset, "Scoring the references", len(dataset), unit=" samples"):
        if sample.error or not sample.has_answer:
            continue
        scored = (rewards(rewards.prediction(sample, text, 1)) for text in _right_answers(sample, chat))
        earned.append(max(scored, key=lambda parts: parts["reward"]))
        if earned[-1]["reward"] <= rewards(rewards.prediction(sample, "", 1))["reward"]:
            unpaid.append(sample)
    if not earned:
        return ["No record has an answer, so the rewards were not tried."]
    means = mean_rewards(list(earned))
    lines = [f"The right answers earn a reward of {means['reward']:.3g} on average:"]
    for name in rewards.weights:
        count = sum(name + REWARD_SUFFIX in parts for parts in earned)
        mean = f"{means[name + REWARD_SUFFIX]:.3g} in {pluralize(count, 'record')}" if count else "applies to no record"
        lines.append(f"  {name}: {mean}")
    if means.get("format" + REWARD_SUFFIX) == 0:
        lines.append("No prompt asks for <think> and <answer> tags, so `format` is unlikely ever to be earned.")
    if unpaid:
        first = unpaid[0]
        lines.append(
            f"In {len(unpaid):,} of {pluralize(len(earned), 'record')} the right answer earns nothing beyond an empty "
            f"one. The first is {first.id} at {first.location}, with the answer {first.answer!r:.60}."
        )
    if 2 * len(unpaid) > len(earned):
        raise VidllmError("\n".join([*lines, "Choose train.objective.rewards that fit these answers."]))
    return lines


def _right_answers(sample: Sample, chat: ChatFormat) -> list[str]:
    """Return the reference as a model would write it, and with tags if the prompt asks for those."""
    opening = "" if chat.opens_thought else "<think>"
    answers = ["</think>" * (chat.opens_thought and "</think>" not in sample.answer) + sample.answer]
    if any("<answer>" in message.content for message in sample.messages[: sample.answer_turn]):
        answers.append(f"{opening}</think><answer>{final_answer(sample.answer)}</answer>")
    return answers
