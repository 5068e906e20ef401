"""Try a run's rewards on its records' own answers, for `vidllm check`."""

from vidllm.config.objectives import REWARD_SUFFIX
from vidllm.data.dataset import Dataset
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import VidllmError, pluralize
from vidllm.objectives.grpo.rewards import Rewards, mean_rewards
from vidllm.progress import progress_bar
from vidllm.scoring.answers import final_answer
from vidllm.types import Sample


def review_rewards(rewards: Rewards, chat: ChatFormat, dataset: Dataset, limit: int) -> list[str]:
    """Return what the references earn. Raise a `VidllmError` if most earn no more than an empty answer.

    They are cut off at `limit` tokens, as the model's own answers are.
    """
    earned = []
    unpaid: list[Sample] = []
    for sample in progress_bar(dataset, "Scoring the references", len(dataset), unit=" samples"):
        if sample.error or not sample.has_answer:
            continue
        each = ((text, chat.token_ids(text)) for text in _right_answers(sample, chat))
        cut = (
            (text if len(ids) <= limit else chat.decode(ids[:limit]), min(len(ids) + 1, limit)) for text, ids in each
        )
        scored = (rewards(rewards.prediction(sample, *answer)) for answer in cut)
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
        lines.append("None earns `format`. The prompt must ask for its tags, and max_new_tokens leave room for them.")
    if unpaid:
        first = unpaid[0]
        lines.append(
            f"In {len(unpaid):,} of {pluralize(len(earned), 'record')} the right answer earns nothing beyond an empty "
            f"one. The first is {first.id} at {first.location}, with the answer {first.answer!r:.60}."
        )
    if 2 * len(unpaid) > len(earned):
        raise VidllmError(
            "\n".join([*lines, "Choose train.objective.rewards, and a max_new_tokens, that fit these answers."])
        )
    return lines


def _right_answers(sample: Sample, chat: ChatFormat) -> list[str]:
    """Return the reference as it is, without its reasoning, and with tags if the prompt asks for those."""
    opening = "" if chat.opens_thought else "<think>"
    texts = dict.fromkeys([sample.answer, final_answer(sample.answer)])
    answers = ["</think>" * (chat.opens_thought and "</think>" not in text) + text for text in texts]
    if any("<answer>" in message.content for message in sample.messages[: sample.answer_turn]):
        answers.append(f"{opening}</think><answer>{final_answer(sample.answer)}</answer>")
    return answers
