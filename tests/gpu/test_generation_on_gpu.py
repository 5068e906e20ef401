"""The generator's kernel and CUDA graphs against plain torch in fp32. Run with `make test-gpu`."""

from unittest import mock

import numpy as np
import pytest
import torch

from support.generation import check_range_attention, loaded_from, prompts_of
from support.runs import LORA, WHOLE, exhaustive
from vidllm.data.batching.packing import collate
from vidllm.inference.generator import Generator
from vidllm.model.generation.completions import Stopping
from vidllm.model.generation.sampling import AnswerKey, Decoding, Sampler

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and VIDLLM_TEST_GPU=1")
SAMPLING = Decoding(temperature=1, top_p=0.99, top_k=200, seed=5)


@pytest.mark.parametrize("seed", range(8))
def test_the_range_kernel(seed):
    check_range_attention(seed, "cuda", *[(torch.bfloat16, 1.5e-2), (torch.float16, 2e-3)][seed // 7], longest=1500)


def test_a_gpu_draws_what_the_cpu_does():
    keys, logits = [AnswerKey(3, number, 1) for number in range(64)], torch.randn(64, 50_000)
    on_cpu, on_gpu = (Sampler(SAMPLING, keys, torch.device(d))(logits.to(d))[0].tolist() for d in ("cpu", "cuda"))
    assert on_cpu == on_gpu


def plain_log_probs(plain, prompt, ids):
    batch = collate([prompt.with_answer(ids)])
    return plain.model(batch, plain.remembered_features(batch.visual_inputs)).log_probs.cpu()


def assert_replays_what_the_plain_path_computes(load, data, replays=True):
    fast, plain = load(torch.bfloat16), load(torch.float32, "train.kernels=plain")
    prompts, stopping = prompts_of(fast, data), Stopping(range(0, 10**4, 41), 24)
    replay = mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay)
    with replay as replayed, mock.patch("vidllm.model.generation.loop._FIRST_CAPACITY", 12):
        answers = Generator(fast, prompts).generate(SAMPLING, stopping, copies=4)
    assert (replayed.call_count > 15) == replays and {answer.has_ended for answer in answers} == {True, False}
    each = zip(np.repeat(prompts_of(plain, data), 4), answers, strict=True)
    expected = torch.cat([plain_log_probs(plain, prompt, answer.token_ids) for prompt, answer in each])
    errors = (torch.tensor([value for answer in answers for value in answer.log_probs]) - expected).abs()
    assert errors.mean() < 0.05 * expected.std(), (errors.mean(), errors.max(), expected.std())
    with mock.patch.multiple("vidllm.model.generation.loop", _PLAIN_PASSES=99, _FIRST_CAPACITY=12):
        assert Generator(fast, prompts).generate(SAMPLING, stopping, copies=4) == answers


@pytest.mark.parametrize(
    "name", ["qwen3_vl", "qwen3_5", "smolvlm", "qwen2_5_vl", "qwen3_vl_moe", *exhaustive("internvl")]
)
def test_each_family(released, data, name):
    def load(dtype, *settings):
        return loaded_from(released(name, *settings), "cuda", dtype)

    assert_replays_what_the_plain_path_computes(load, data, replays=name not in ("qwen3_vl_moe", "internvl"))


@pytest.mark.parametrize("more", [[], ["model.quantize=nf4"]], ids=["lora", "qlora"])
def test_trained_adapters_and_a_window(train, configure, model, data, more):
    if more:
        pytest.importorskip("bitsandbytes")
    train(1, config := configure(WHOLE, LORA, f"model.llm={model('mistral')}", *more, "train.steps=2"))

    def load(dtype, *settings):
        return loaded_from(configure(f"model={{init_from: {config.output_dir}}}", *settings), "cuda", dtype)

    assert_replays_what_the_plain_path_computes(load, data)
