"""Several questions on each of a few videos, and preference pairs, with their training in plain torch."""

import torch
import torch.nn.functional as F

from support.data import llava_row
from support.reference import Reference
from support.stock import Stock

# With up to three questions a video these are seven samples. The text before one question on 3s.mp4 differs.
QUESTIONS = [
    llava_row("a1", "9s.mp4", "<video>\nwhat is in the video?", "a red ball moves, and then a blue ball moves"),
    llava_row("b1", "3s.mp4", "<video>\nwhat moves?", "a ball", "how many?", "two"),
    llava_row("text", "", "why?", "it is"),
    llava_row("a2", "./9s.mp4", "<video>\nwhat is in the video?", "a red ball"),
    llava_row("c1", "still.png", "<image>\nwhat is it?", "blue"),
    llava_row("b2", "3s.mp4", "what is it?\n<video>", "é 猫 green"),
    llava_row("a3", "9s.mp4", "<video>\nwhy?", "red"),
    llava_row("same-text", "", "why?", "it is"),
    llava_row("b3", "3s.mp4", "<video>\nhow many?", "one"),
    llava_row("c2", "still.png", "<image>\nwhy?", "two green"),
    llava_row("a4", "9s.mp4", "<video>\nand then?", "a blue ball"),
    llava_row("alone", "1s.mp4", "<video>\nwhy?", "red"),
]
SHARED = "data.questions_per_video=3", "train.batch_size=7"
SEPARATE = f"train.batch_size={len(QUESTIONS)}"

# In ms-swift's form, but for the names of the turns' fields.
PAIRS = [
    llava_row("long", "9s.mp4", "<video>\nwhat is in the video?", "a red ball moves") | {"rejected_response": "a red"},
    llava_row("text", "", "why?", "it is") | {"rejected_response": "a ball is a ball"},
    llava_row("turns", "3s.mp4", "what moves?", "a ball", "how many?", "two") | {"rejected_response": "one green"},
    llava_row("other", "5s.mp4", "<video>\nwhat is it?", "blue") | {"rejected_videos": ["1s.mp4"]},
    llava_row("image", "still.png", "what is in <image> it?", "blue") | {"rejected_response": "red"},
    llava_row("again", "9s.mp4", "<video>\nwhy?", "red") | {"rejected_response": "é 猫 green"},
]
DPO = "train.objective={type: dpo, beta: 0.3, sft_weight: 0.5}", "train.batch_size=3"
DPO_KEYS = "loss", "dpo_loss", "sft_loss", "reward_chosen", "reward_rejected", "reward_margin"


def rejected_row(row):
    *prompt, answer = row["conversations"]
    other = row | {"conversations": [*prompt, answer | {"value": row.get("rejected_response", answer["value"])}]}
    return other | ({"video": row["rejected_videos"][0]} if "rejected_videos" in row else {})


class _WithFrozenCopy:
    """Replaces the supervised loss by DPO's. Each answer is a forward pass of its own, in each of two whole models."""

    def start(self, config, frozen):
        self.settings, self.frozen, self.history = config.train.objective, frozen, []
        return self

    def last_answer(self, row, root):
        logits, labels = self.logits_and_labels(row, root)
        end = int((labels != -100).nonzero().max()) + 1
        start = int((labels[:end] == -100).nonzero().max()) + 1
        return logits[start - 1 : end - 1].log_softmax(-1)[range(end - start), labels[start:end]]

    def loss(self, rows, root):
        chosen, rejected = ([self.last_answer(own(row), root) for row in rows] for own in (dict, rejected_row))
        with torch.no_grad():
            before = [[self.frozen.last_answer(own(row), root) for row in rows] for own in (dict, rejected_row)]
        wins, loses = (
            self.settings.beta * torch.stack([now.sum() - then.sum() for now, then in zip(*both, strict=True)])
            for both in zip((chosen, rejected), before, strict=True)
        )
        dpo, sft = -F.logsigmoid(wins - loses).mean(), -torch.cat(chosen).mean()
        values = dpo + self.settings.sft_weight * sft, dpo, sft, wins.mean(), loses.mean(), (wins - loses).mean()
        self.history.append({key: value.item() for key, value in zip(DPO_KEYS, values, strict=True)})
        self.history[-1]["reward_accuracy"] = (wins > loses).float().mean().item()
        return values[0]


class _ComposedDpo(_WithFrozenCopy, Reference):
    def logits_and_labels(self, row, root):
        embeds, labels = self.sequence(row, root)
        return self.llm(inputs_embeds=embeds).logits[0], labels


class _StockDpo(_WithFrozenCopy, Stock):
    def logits_and_labels(self, row, root):
        inputs = self.inputs(row, root)
        return self.forward(inputs), self.labels(inputs["input_ids"][0])


def plain_dpo(config):
    """Return DPO in plain torch, for a composed or a released model."""
    kind, given = (_StockDpo, config.model.init_from) if config.model.init_from else (_ComposedDpo, config)
    return kind(given).start(config, kind(given))
