"""GRPO and distillation by TRL's losses on the stock model, one answer at a time, from a run's own sampled answers."""

import contextlib
import copy
import json
import os
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import transformers as tf
from torch.nn.utils.rnn import pad_sequence

import vidllm
from support.data import ROWS
from support.runs import read_lines
from support.stock import Stock

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
PLUGIN = f"plugins=[{Path(__file__).with_name('rewards_plugin.py')}]"
RECORDS = [ROWS[index] | {"Scale": index + 1, "flat": index == 5} for index in (0, 5, 1, 4, 6, 7)]
"""Three at a time: two videos and a text, of which the second's rewards are equal; an image and two videos."""
STEPS = PLUGIN, "train.steps=2", "train.batch_size=3", "log.rollouts_every=1"
VIDEO_R1 = {"problem_id": 7, "problem": "Which?", "data_type": "video", "problem_type": "multiple choice"}
VIDEO_R1 |= {"options": ["A. red", "B. blue"], "solution": "<answer>B</answer>", "path": "./3s.mp4", "data_source": "X"}
TIME_R1 = {"video": "./3s.mp4", "duration": 3.0, "timestamp": [1.0, 2.5], "sentence": "A ball rolls.", "qid": "q1"}
TIME_R1 |= {"video_start": 39.0, "video_end": 42.0, "difficulty": 50.0, "pred": [0.0, 3.0]}


def grpo(**settings):
    usual = {"type": "grpo", "rewards": {"letters": 0.5}, "group_size": 3, "max_new_tokens": 6}
    return f"train.objective={json.dumps(usual | settings)}"


def distill(teacher, **settings):
    return f"train.objective={json.dumps({'type': 'distill', 'teacher': str(teacher), 'max_new_tokens': 6} | settings)}"


def rollouts_of(config, step):
    """Return the lines of a step's answers, by their record's id."""
    by_id = defaultdict(list)
    for line in read_lines(config.output_dir / f"rollouts/step-{step}.jsonl"):
        by_id[line["id"]].append(line)
    return dict(by_id)


def marks_of(folder):
    """Return the ids of a model's end of turn and of its placeholder for media."""
    config = tf.AutoConfig.from_pretrained(folder)
    config = getattr(config, "thinker_config", config)
    placeholder = getattr(config, "video_token_id", None) or getattr(config, "image_token_id", None) or 0
    return [tf.AutoTokenizer.from_pretrained(folder).eos_token_id, placeholder]


@contextlib.contextmanager
def favouring(ids):
    """Sample these tokens often, which a random model would hardly do."""
    from vidllm.model.generation.sampling import Sampler

    real = Sampler._noise

    def noise(sampler, vocabulary):
        values = real(sampler, vocabulary)
        for id_ in ids:
            values[:, id_] += 4.5
        return values

    with mock.patch.object(Sampler, "_noise", noise):
        yield


def answer_logits(stock, row, root, ids):
    """Return the logits of an answer's tokens. The model would take a placeholder among them for a medium's place."""
    inputs = stock.inputs(row, root, prompt=True)
    length, word = inputs["input_ids"].shape[1], stock.processor.tokenizer.encode("a", add_special_tokens=False)[0]
    true_ids = torch.cat([inputs["input_ids"], torch.tensor([ids])], 1)
    for key, filler in {"input_ids": word, "attention_mask": 1, "mm_token_type_ids": 0}.items():
        if key in inputs:
            inputs[key] = torch.nn.functional.pad(inputs[key], (0, len(ids)), value=filler)

    def with_answer(_, given):
        return torch.cat([given[0][:, :length], true_ids[:, length:]], 1) if given[0].shape == true_ids.shape else None

    with contextlib.ExitStack() as hooks:
        for name, module in stock.model.named_modules():
            if name.endswith(("embed_tokens", "embed_tokens_per_layer")):
                hooks.enter_context(module.register_forward_pre_hook(with_answer))
        return stock.forward(inputs)[length - 1 : -1]


class Oracle(Stock):
    """Follows a finished run step by step, with a loss of its own."""

    def __init__(self, config):
        super().__init__(config.model.init_from)
        self.config, self.settings = config, config.train.objective
        [source] = config.data.train
        self.rows, self.root = json.loads(Path(source.path).read_text()), source.media_root
        self.first = copy.deepcopy(self)
        if lora := config.model.lora:
            self.add_adapters(lora, config.seed)

    def follow(self):
        """Return each step's metrics."""
        train, groups = self.config.train, []
        for part, weights in self.parts().items():
            rate = getattr(train.lr, part)
            for name, weight in weights.items():
                if weight.requires_grad_(weight.requires_grad and rate is not None).requires_grad:
                    decay = train.weight_decay * (weight.ndim > 1 and "norm" not in name)
                    groups.append({"params": [weight], "lr": rate, "weight_decay": decay})
        optimizer, trained = torch.optim.AdamW(groups, eps=train.eps), [group["params"][0] for group in groups]
        history = []
        for step in range(1, train.steps + 1):
            rows, updates = self.rows[(step - 1) * train.batch_size :][: train.batch_size], defaultdict(list)
            for metrics in self.losses(rows, rollouts_of(self.config, step)):
                for weight in trained:
                    weight.grad = torch.zeros_like(weight)
                metrics["loss"].backward()
                metrics["grad_norm"] = torch.nn.utils.clip_grad_norm_(trained, train.clip)
                optimizer.step()
                for name, value in metrics.items():
                    updates[name].append(float(torch.as_tensor(value).detach()))
            history.append({name: sum(values) / len(values) for name, values in updates.items()})
        return history

    def assert_same(self, metrics, tolerance=2e-3):
        """Compare each step's metrics, and how far each weight has moved, which shows each one's gradients."""
        for ours, theirs in zip(metrics, self.follow(), strict=True):
            assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=tolerance, abs=2e-5)
        vidllm.export_model(self.config.output_dir, self.config.output_dir / "export")
        exported = Stock(self.config.output_dir / "export").model.state_dict()
        for module in self.model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.merge()
        theirs = {name.replace(".base_layer", ""): weight for name, weight in self.model.state_dict().items()}
        moved = {name: (theirs[name] - weight).norm() for name, weight in self.first.model.state_dict().items()}
        assert max(moved.values()) > 1e-3
        for name, distance in moved.items():
            assert (exported[name] - theirs[name]).norm() <= 10 * tolerance * distance + 1e-3 * max(moved.values()), (
                name
            )


class GrpoOracle(Oracle):
    def losses(self, rows, rollouts):
        settings = self.settings
        answers = [(row, line["token_ids"]) for row in rows for line in rollouts[row["id"]]]
        rewards = torch.tensor([[line["reward"] for line in rollouts[row["id"]]] for row in rows], dtype=torch.float64)
        advantages = rewards - rewards.mean(1, keepdim=True)
        advantages /= 1 if settings.loss == "dr_grpo" else rewards.std(1, keepdim=True) + 1e-4
        assert [line["advantage"] for row in rows for line in rollouts[row["id"]]] == pytest.approx(
            advantages.flatten().tolist()
        )
        mask = pad_sequence([torch.ones(len(ids)) for _, ids in answers], batch_first=True)
        with torch.no_grad():
            old, entropies = self.log_probs(self, answers)
            reference = self.log_probs(self.first, answers)[0]
        inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask)
        inputs |= {"advantages": advantages.flatten().float(), "num_items_in_batch": mask.sum()}
        inputs |= {"old_per_token_logps": old, "ref_per_token_logps": reference}
        for _ in range(settings.updates):
            loss, logged = self.trl_loss(self.log_probs(self, answers)[0], inputs)
            yield (
                {"loss": loss, "entropy": entropies.sum() / mask.sum(), "answer_length": mask.sum(1).mean()}
                | ({"kl": logged["kl"][0]} if settings.beta else {})
                | (
                    {"clipped": logged["clip_ratio/region_mean"][0]}
                    if settings.updates > 1 and settings.loss != "gspo"
                    else {}
                )
            )

    def log_probs(self, stock, answers):
        each = (answer_logits(stock, row, self.root, ids) / self.settings.temperature for row, ids in answers)
        odds = [torch.distributions.Categorical(logits=logits) for logits in each]
        chosen = [of_answer.log_prob(torch.tensor(ids)) for of_answer, (_, ids) in zip(odds, answers, strict=True)]
        return [pad_sequence(values, batch_first=True) for values in (chosen, [one.entropy() for one in odds])]

    def trl_loss(self, log_probs, inputs):
        from trl import GRPOTrainer

        settings = self.settings
        low, high = settings.clip or {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}.get(settings.loss, (0.2, 0.2))
        trainer = SimpleNamespace(
            loss_type=settings.loss.replace("gspo", "grpo"),
            importance_sampling_level="sequence" if settings.loss == "gspo" else "token",
            beta=settings.beta,
            epsilon_low=low,
            epsilon_high=high,
            max_completion_length=settings.max_new_tokens,
            current_gradient_accumulation_steps=1,
            top_entropy_quantile=1,
            off_policy_mask_threshold=None,
            model=SimpleNamespace(training=True),
            _metrics={"train": defaultdict(list)},
            args=SimpleNamespace(use_bias_correction_kl=False, delta=None, steps_per_generation=1),
            accelerator=SimpleNamespace(
                num_processes=1, gather=lambda value: value, reduce=lambda value, *_, **__: value
            ),
            _get_per_token_logps_and_entropies=lambda *_, **__: (log_probs, torch.zeros_like(log_probs), None),
            **dict.fromkeys(["use_vllm", "aux_loss_enabled", "_entropy_bonus_enabled"], False),
        )
        return GRPOTrainer._compute_loss(trainer, None, inputs), trainer._metrics["train"]


class DistillOracle(Oracle):
    def __init__(self, config, **teachers_frames):
        super().__init__(config)
        self.teacher = Stock(self.settings.teacher, **teachers_frames)

    def losses(self, rows, rollouts):
        from trl.experimental.gkd import GKDTrainer

        student = torch.cat([self.logits(self, row, rollouts) for row in rows])
        with torch.no_grad():
            teacher = torch.cat([self.logits(self.teacher, row, rollouts) for row in rows])
        common = min(student.shape[1], teacher.shape[1])
        settings = {"beta": self.settings.beta, "temperature": self.settings.temperature}
        labels = torch.zeros(1, len(student), dtype=torch.long)
        yield {
            "loss": GKDTrainer.generalized_jsd_loss(
                student[None, :, :common], teacher[None, :, :common], labels, **settings
            )
        }

    def logits(self, stock, row, rollouts):
        if row["id"] in rollouts:
            [line] = rollouts[row["id"]]
            turns = row["conversations"]
            whole = row | {"conversations": turns if len(turns) % 2 == 0 else [*turns, {"value": "unknown"}]}
            return answer_logits(stock, whole, self.root, line["token_ids"])
        inputs = stock.inputs(row, self.root)
        is_labelled = stock.labels(inputs["input_ids"][0])[1:] != -100
        return stock.forward(inputs)[:-1][is_labelled]
