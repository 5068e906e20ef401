"""The five failures of docs/zero3.md: each through the trainer, and each fix as the manual prints it."""

import contextlib
import json
import re

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import vidllm
from support import tiny
from support.data import ROWS, source
from support.launching import ROOT
from support.reference import Reference
from support.runs import OFFLOAD, assert_same_run, built_weights, read_lines


@pytest.mark.exhaustive
def test_one_chunk_against_many(train, configure, data, tmp_path):
    config = configure(source(tmp_path, [ROWS[0], ROWS[5]], data), "video.chunk_frames=1", "train.steps=2", *OFFLOAD)
    metrics = train(2, config)
    assert metrics[0]["frames"] == 8 + 1
    assert_same_run(metrics, Reference(config).train())


def load_tower_under_zero(name, precision):
    import deepspeed

    dtype = getattr(torch, precision)
    tower = vidllm.load_tower(name, dtype=dtype)
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=settings, dtype=torch.float32):
        late = torch.nn.Conv2d(3, 4, 2)
    with pytest.raises(vidllm.VidllmError, match=r"Load it before zero\.Init"):
        vidllm.StreamingEncoder(late)
    features = vidllm.StreamingEncoder(tower)(torch.zeros(3, 40, 40, 3, dtype=torch.uint8).numpy())
    return list(tower.model.embeddings.patch_embedding.weight.shape), list(features.shape), features.dtype == dtype


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32"])
def test_the_patch_convolution_is_whole(ranks, model, precision):
    found = ranks(2).run(load_tower_under_zero, model("siglip"), precision)
    assert found == [([24, 3, 8, 8], [3, 25, 24], True)] * 2


def test_the_partitioned_qformer_holds_berts_weights(ranks, configure, model):
    config = configure(f"model.connector={{type: llama_vid, bert: {model('bert')}}}", *OFFLOAD)
    built = ranks(2).run(built_weights, config)[0][0]["connector"]
    qformer = {name.partition("qformer.")[2]: tensor for name, tensor in built.items() if "qformer." in name}
    stored = {name.removeprefix("bert."): t for name, t in load_file(f"{model('bert')}/model.safetensors").items()}
    stored = {name: t for name, t in stored.items() if not name.startswith("cls.") and "token_type" not in name}
    assert len(stored) == 4 + 3 * 16
    for name, tensor in stored.items():
        ours = name.replace("attention.self", "attention.attention").replace("s.LayerNorm", "s.layernorm")
        assert torch.equal(torch.as_tensor(qformer[ours]), tensor), name


@pytest.mark.exhaustive
def test_llama_vid_with_video_on_one_rank_only(train, configure, model, data, tmp_path):
    rows = [ROWS[0], ROWS[1], ROWS[2], ROWS[3], ROWS[1], ROWS[6]]
    connector = f"model.connector={{type: llama_vid, bert: {model('bert')}, queries: 2}}"
    config = configure(source(tmp_path, rows, data), connector, "video.connector_frames=1", "train.steps=3", *OFFLOAD)
    assert_same_run(train(2, config), Reference(config).train())


@contextlib.contextmanager
def rank_one_ends_at_once():
    from unittest import mock

    from vidllm.data.processing.tokenization import ChatFormat
    from vidllm.distributed import collectives

    every_token = mock.patch.object(ChatFormat, "stop_ids", list(range(len(tiny.tokenizer()))))
    with every_token if collectives.rank() == 1 else contextlib.nullcontext():
        yield


def test_one_rank_ends_first_then_all_save(train, configure, data, tmp_path):
    evaluation = source(tmp_path, ROWS[:2], data, "eval"), "eval={every: 1, max_new_tokens: 20}"
    config = configure(*evaluation, "train.steps=1", "train.lr={connector: 0, llm: 0}", *OFFLOAD)
    train(2, config, rank_one_ends_at_once)
    answers = [row["prediction"] for row in read_lines(config.output_dir / "eval/step-1.jsonl")]
    assert answers == [Reference(config).answer(ROWS[0], data, 20), ""] and len(answers[0]) > 10
    assert all(t.numel() for t in load_file(config.output_dir / "checkpoint-1/llm/model.safetensors").values())


def run_the_manual(names, videos):
    from vidllm.distributed import collectives

    names["videos"] = videos[collectives.rank()]
    page = (ROOT / "docs/zero3.md").read_text()
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    names["engine"].destroy()
    return [answer.shape[1] for answer in names["answers"]], {k: v.numpy() for k, v in names["weights"].items()}


def test_the_manuals_fixes_give_plain_torchs_weights(ranks, model, data, tmp_path):
    torch.manual_seed(0)
    llm = tf.AutoModelForCausalLM.from_pretrained(model("llama-untied"))
    llm.projector = torch.nn.Linear(24, 32)
    save_file(llm.projector.state_dict(), tmp_path / "projector.safetensors")
    settings = json.loads("""{
        "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0,
        "optimizer": {"type": "SGD", "params": {"lr": 0.5}}, "zero_allow_untested_optimizer": true,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5000}
    }""")
    names = {"TOWER": model("siglip"), "LLM": model("llama-untied"), "PROJECTOR": tmp_path / "projector.safetensors"}
    videos = [data / "9s.mp4", data / "3s.mp4"]
    (lengths, weights), (_, none) = ranks(2).run(run_the_manual, names | {"DS_CONFIG": settings}, [videos, []])

    encode, optimizer = (
        vidllm.StreamingEncoder(vidllm.load_tower(model("siglip"))),
        torch.optim.SGD(llm.parameters(), 0.5),
    )
    for path in videos:
        clip = encode(vidllm.read_video(path, size=(40, 40)).frames)
        optimizer.zero_grad()
        (llm(inputs_embeds=llm.projector(clip.mean(1))[None]).logits.logsumexp(-1).mean() / 2).backward()
        optimizer.step()
    assert (lengths, none) == ([9, 3], {})
    for name, tensor in llm.state_dict().items():
        torch.testing.assert_close(torch.from_numpy(weights[name]), tensor, rtol=1e-3, atol=1e-5)
