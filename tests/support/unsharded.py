"""vidllm's model, processor and objective in this process, without DeepSpeed."""

import torch

from support.media import example_of
from support.runs import family_and_strategy
from vidllm import StreamingEncoder
from vidllm.data.batching.packing import collate, pack
from vidllm.data.dataset import Dataset
from vidllm.families.building import (
    add_llm_adapters,
    assemble,
    load_audio_tower,
    new_connectors,
    seeded,
    weights_of_connectors,
)
from vidllm.model.activations.policy import PolicyChooser
from vidllm.objectives.base import StepTotals
from vidllm.objectives.choice import build_objective
from vidllm.training.optim import freeze
from vidllm.vision.features import TowerFeatures

CPU = torch.device("cpu")


class Unsharded:
    def __init__(self, config):
        self.config = config
        family, strategy = family_and_strategy(config)
        self.family = family
        connector, llm = new_connectors(family), family.load_llm(torch.float32)
        connector.load_state_dict(weights_of_connectors(family, config.seed))
        with seeded(config.seed):
            add_llm_adapters(family, llm)
        freeze(connector, llm, strategy.trainable)
        like = torch.empty(0)
        self.model = assemble(
            family, connector, llm, strategy.fast_path, config.video.connector_frames, like, None
        ).train()
        encoder = StreamingEncoder(family.load_tower(torch.float32), config.video.chunk_frames)
        self.source = TowerFeatures(encoder, load_audio_tower(family, torch.float32, CPU))
        self.choose_policy = PolicyChooser(strategy.activations, config.train, CPU)
        processor = family.processor(config.video, config.data.max_sample_tokens)
        self.examples = [example_of(processor, sample) for sample in Dataset(config.data.train, 0, "data.train")]

    def backward(self):
        """Run all the samples as one step. Return the loss and the number of micro-batches."""
        batches = [collate(group) for group in pack(self.examples, self.model.fast_path.max_tokens)]
        totals, total = StepTotals(len(self.examples), sum(e.num_label_tokens for e in self.examples)), 0
        for batch in batches:
            output = self.model(batch, self.source.features(batch.visual_inputs), self.choose_policy)
            (loss := build_objective(self.config.train).loss(output, batch, totals)).value.backward()
            total += loss.metrics["loss"].item()
        return total, len(batches)


def assert_same_gradients(found, expected):
    """Compare two modules, weight by weight."""
    expected = {name: weight.grad for name, weight in expected.named_parameters() if weight.requires_grad}
    assert {name for name, weight in found.named_parameters() if weight.requires_grad} == expected.keys()
    scale = max((gradient.norm() for gradient in expected.values() if gradient is not None), default=0)
    for name, gradient in expected.items():
        difference = found.get_parameter(name).grad - (0 if gradient is None else gradient)
        assert difference.norm() <= 1e-3 * (0 if gradient is None else gradient.norm()) + 1e-5 * scale, name
