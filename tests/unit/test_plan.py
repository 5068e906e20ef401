"""`vidllm plan` says what a run needs, with no GPU and no weights."""

import importlib
import json
import re
from unittest import mock

import pytest
import torch
import transformers as tf
from typer.testing import CliRunner

from support import tiny
from support.launching import ROOT
from support.tiny import QWEN_7B
from vidllm import load_config
from vidllm.cli import app
from vidllm.cli.plan import step_sizes
from vidllm.data.batching.prefix_sharing import GroupSize
from vidllm.data.processing.size_estimates import SizeEstimate
from vidllm.errors import VidllmError
from vidllm.families.defaults import resolve_run
from vidllm.objectives.base import MemoryUse, Objective
from vidllm.pipeline.step_sizes import StepSizes
from vidllm.training.memory_plan import MemoryPlanner
from vidllm.types import AttentionLayout

TOWER_TRAINS = "train.lr={connector: 1e-3, llm: 1e-5, tower: 2e-6}"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    root = tmp_path_factory.mktemp("plan")
    for part in (QWEN_7B, tiny.tokenizer()):
        part.save_pretrained(root / "llm")
    for part in (tf.SiglipVisionConfig(), tf.SiglipImageProcessor()):
        part.save_pretrained(root / "tower")
    (root / "run.yaml").write_text(json.dumps({"model": {part: str(root / part) for part in ("llm", "tower")}}))

    def run(gpus, gib, *overrides):
        arguments = ["plan", "--config", str(root / "run.yaml"), f"--gpus={gpus}", f"--gpu-memory={gib}", *overrides]
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return done.exit_code, done.stdout

    return run


def gib(said, part):
    """The part's figures, the GPU's before the host's."""
    return [float(figure) for figure in re.findall(rf"{part} +([\d.]+)", said)]


def test_the_optimizer_is_counted_from_the_shapes(plan):
    status, said = plan(8, 80)
    with torch.device("meta"):
        weights = tf.Qwen2ForCausalLM(QWEN_7B).num_parameters() + (768 + 3584) * 3584
    assert status == 0 and "It fits on 8 GPUs of 80 GiB" in said
    assert gib(said, "optimizer") == pytest.approx([12 * weights / 8 / 2**30], abs=0.06)


@pytest.mark.parametrize(
    ("gpus", "memory", "settings", "needed"),
    [
        (1, 40, [], "zero.offload_optimizer=cpu"),
        (1, 5, ["model.lora={}", "video.max_frames=8"], "train.max_tokens="),
        (1, 7.5, ["model.lora={}", "video.max_frames=500", "train.tile_tokens=65536"], "train.tile_tokens="),
        (8, 8.5, [TOWER_TRAINS], "zero.offload_params=cpu"),
    ],
)
def test_the_advice_fits_and_none_of_it_is_spare(plan, gpus, memory, settings, needed):
    status, said = plan(gpus, memory, *settings)
    advice = re.search(r"with:\n  (.*)", said)[1]
    assert status == 1 and needed in advice and plan(gpus, memory, *settings, *advice.split())[0] == 0
    for left_out in advice.split():
        assert plan(gpus, memory, *settings, *set(advice.split()) - {left_out})[0] == 1


def test_sampling_and_a_second_model_are_counted(plan):
    lora, long = "model.lora={}", "train.objective={type: grpo, group_size: 256, max_new_tokens: 4096}"
    keys = 256 * 4096 * 28 * 2 * 4 * 128 * 2 / 2**30
    status, said = plan(1, 60, lora, long, "train.kernels=plain")
    assert status == 1 and gib(said, "Per GPU")[0] > keys + gib(said, "weights")[0]
    with_kl = "train.objective={type: grpo, beta: 0.04}"
    assert gib(plan(8, 80, with_kl)[1], "teacher or reference") == pytest.approx([14.2], abs=0.1)
    assert not gib(plan(8, 80, with_kl, lora, "train.lr={llm: 1e-5}")[1], "teacher or reference")


def test_when_nothing_is_enough_it_names_only_what_is_left_to_try(plan):
    assert re.search("no setting that keeps the losses.*model.lora", plan(1, 4)[1])
    said = plan(1, 2, "model.lora={}")[1]
    assert "no setting that keeps the losses" in said and "model.lora" not in said


@pytest.mark.parametrize("memory", [27, 60, 80, 100])
def test_the_verdict_follows_from_the_figure_shown(plan, memory):
    # One such video leaves much of a row empty, and shorter ones would fill it.
    status, said = plan(8, memory, "train.recompute=false", "video.max_frames=160")
    assert (status == 0) == (gib(said, "Per GPU")[0] <= 0.9 * memory)


def test_frames_that_a_sample_has_no_room_for_are_not_counted(plan):
    said = plan(8, 80, "video.max_frames=4096", "data.max_sample_tokens=4900")[1]
    assert "up to 87 frames. That is less than asked, to fit into data.max_sample_tokens" in said
    assert gib(said, "  frames") == gib(plan(8, 80, "video.max_frames=87")[1], "  frames")


def test_it_says_what_is_frozen_and_what_idles(plan):
    said = plan(130, 80, "train.lr.llm=2e-5")[1]
    assert "connector frozen, llm 2e-05, tower frozen" in said and "2 of the GPUs idle" in said
    assert "idle. train.batch_size=8 or train.sequence_parallel=4 would use" in plan(8, 80, "train.batch_size=3")[1]
    assert "idle. train.batch_size=16 would use" in plan(16, 80, "train.batch_size=1")[1]


@pytest.mark.parametrize(("gpus", "split", "spans"), [(16, 16, True), (24, 3, True), (16, 8, False), (6, 3, False)])
def test_it_says_when_a_split_spans_hosts(plan, gpus, split, spans):
    assert ("spans hosts of 8" in plan(gpus, 80, f"train.sequence_parallel={split}")[1]) == spans


@pytest.fixture
def workloads(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    return importlib.import_module("workloads")


def write_shapes(workloads, size, folder):
    for part in (workloads.llm_config(size), tiny.tokenizer()):
        part.save_pretrained(folder / "llm")
    for part in (workloads.tower_config(toy=False), tf.SiglipImageProcessor(size={"height": 384, "width": 384})):
        part.save_pretrained(folder / "tower")


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("short", 74.8),
        ("offload", 84.5),
        ("lora", 75.5),
        ("frames-1024", 116.1),
        ("small-card-1024", 20.6),
        ("split", 22.2),
    ],
)
def test_it_is_close_to_the_peaks_that_the_benchmarks_measured(workloads, tmp_path, name, peak):
    run = importlib.import_module("runs").RUNS[name]
    write_shapes(workloads, run.llm, tmp_path)
    settings = {
        "model": {part: str(tmp_path / part) for part in ("llm", "tower")},
        "data": {"max_sample_tokens": 10**6},
        "train": {"batch_size": len(run.steps[0]), "lr": {"connector": 1e-4, "llm": 1e-5}},
    }
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    config, family = resolve_run(load_config(tmp_path / "run.yaml", run.options.split()))

    def size(frames):
        tokens, labels = workloads.length(frames), workloads.ANSWER_TOKENS
        sample = SizeEstimate(frames, tokens, True, frames * workloads.TOKENS_PER_FRAME, labels, frames)
        return GroupSize(frames, AttentionLayout((tokens,)), True, labels, sample)

    sizes = StepSizes([list(map(size, step)) for step in run.steps[-run.measured :]], has_all_samples=True)
    estimate = MemoryPlanner(family, config, {}, sizes).estimate(config, run.ranks, 139.8 * 2**30)
    assert 0.97 < sum(estimate.gpu.values()) / 2**30 / peak < 1.1


def test_the_manuals_long_video_fits_eight_cards_and_a_terabyte(workloads, tmp_path, monkeypatch):
    write_shapes(workloads, "1.5b", tmp_path)
    page = (ROOT / "docs/long-videos.md").read_text()
    (tmp_path / "run.yaml").write_text(re.search("```yaml(.*?)```", page, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    command = re.search("^vidllm (plan .*)", page, re.MULTILINE)[1].split()
    done = CliRunner().invoke(app, [*command, "model.llm=llm", "model.tower=tower"])
    assert done.exit_code == 0 and gib(done.stdout, "Per host of 8 GPUs")[0] < 10**12 / 2**30
    assert int(re.search(r"has ([\d,]+) tokens on each GPU", done.stdout)[1].replace(",", "")) > 16384 * 196 / 8


def test_sizes_in_a_deepspeed_file_count(plan, tmp_path):
    sizes = {"reduce_bucket_size": 2**30, "stage3_max_live_parameters": 2**31, "stage3_prefetch_bucket_size": 2**29}
    sharding = sizes | {"stage": 3, "offload_optimizer": {"device": "cpu", "ratio": 0.25}}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": sharding}))
    said, [whole] = plan(8, 80, f"zero.config={tmp_path}/ds.json")[1], gib(plan(8, 80)[1], "optimizer")
    assert gib(said, "ZeRO's buffers") == [2 + 4 + 1]
    assert gib(said, "optimizer") == pytest.approx([0.75 * whole, 8 * 0.25 * whole], rel=0.01)


@pytest.mark.parametrize(("kernels", "element"), [("plain", 4), ("fast", 2)])
def test_a_larger_sub_group_needs_a_copy_of_its_gradients(plan, tmp_path, kernels, element):
    peaks = []
    for size in (2**32, 6 * 2**30):
        (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"sub_group_size": size}}))
        settings = "train.max_tokens=1", "train.recompute=true", f"train.kernels={kernels}"
        peaks += gib(plan(1, 200, f"zero.config={tmp_path}/ds.json", *settings)[1], "Per GPU")
    assert peaks[1] - peaks[0] == pytest.approx(element * (6 - 4), abs=0.1)


def test_a_layer_that_the_tower_lacks_is_refused(plan):
    with pytest.raises(VidllmError, match="the tower has 12 layers"):
        plan(8, 80, "model.tower_layer=40")


def test_it_plans_for_unpacked_samples_where_training_cannot_pack(plan, model):
    def tokens(llm):
        said = plan(1, 80, f"model.llm={model(llm)}", "video.max_frames=8")[1]
        return int(re.search(r"A micro-batch has ([\d,]+) tokens", said)[1].replace(",", ""))

    assert tokens("gemma2") == 8 * 49 + 512 < tokens("llama") / 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.lora={}", "train.lr={connector: 1e-3}"], "the adapters would not train"),
        (["train.router_aux_loss=1"], "no load-balancing loss"),
        (["model.connector={type: perceiver, clip_frames: 64}"], "less than one clip"),
        (["zero.stage=2", "zero.offload_params=cpu"], "needs zero.stage 3"),
    ],
)
def test_it_refuses_what_training_refuses(plan, settings, message):
    with pytest.raises(VidllmError, match=message):
        plan(8, 80, *settings)


def test_shared_questions_and_pairs_lengthen_the_sequence(plan):
    def tokens(*settings):
        said = plan(8, 80, "train.max_tokens=100", *settings)[1]
        return int(re.search(r"A micro-batch has ([\d,]+) tokens", said)[1].replace(",", ""))

    alone, dpo, eight = tokens(), "train.objective={type: dpo}", "data.questions_per_video=8"
    assert [tokens(eight) - alone, tokens(dpo) - alone, tokens(dpo, eight) - alone] == [7 * 512, 512, 15 * 512]
    assert [tokens(eight, "train.kernels=plain"), tokens(dpo, "train.kernels=plain")] == [alone, 2 * alone]
    assert tokens(eight, f"data.max_sample_tokens={alone + 1100}") == alone + 2 * 512


def test_a_video_too_long_for_one_gpu_gets_a_split(plan):
    long = "video.max_frames=32768", "data.max_sample_tokens=10000000", "train.batch_size=1"
    status, said = plan(8, 80, *long)
    split = re.search(r"train.sequence_parallel=\d", said)[0]
    assert status == 1 and plan(8, 80, *long, split)[0] == 0
    [four], [eight] = (gib(plan(8, 80, *long, f"train.sequence_parallel={n}")[1], "features") for n in (4, 8))
    assert four == pytest.approx(2 * eight, abs=0.11)
    with pytest.raises(VidllmError, match="does not divide the number of ranks, 8"):
        plan(8, 80, "train.sequence_parallel=3")


def test_quantised_weights_are_whole_on_each_gpu(plan):
    for gpus in (1, 8):
        status, said = plan(gpus, 11, "model.lora={}", "model.quantize=nf4")
        assert status == 0 and gib(said, "4-bit weights") == [3.1]


def test_the_host_holds_each_ranks_process_and_its_decoders(plan):
    few, many = (gib(plan(8, 80, f"data.workers={workers}")[1], "processes")[0] for workers in (1, 17))
    assert few > 8 and many - few == pytest.approx(8 * 16 * 64 / 1024, abs=0.11)


@pytest.fixture
def narrow(configure, tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_key_value_heads": 8}
    for part in (tf.LlamaConfig(**sizes), tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    return lambda *own: resolve_run(
        configure(f"model.llm={tmp_path}", "train.precision=bf16", "zero.config=null", *own)
    )


@pytest.mark.parametrize(
    ("memory", "settings", "tokens"),
    [
        (140, [], None),
        (60, [], 16384),
        (60, ["train.max_tokens=30000"], 30000),
        (60, ["data.questions_per_video=4"], None),
        (40, ["zero.offload_optimizer=cpu", "zero.offload_params=cpu"], None),
    ],
)
def test_a_narrow_llm_takes_shorter_micro_batches_before_it_recomputes(narrow, memory, settings, tokens):
    config, family = narrow(*settings)
    assert MemoryPlanner(family, config, {}).settled(config, 1, memory * 2**30).train.max_tokens == tokens


@pytest.mark.parametrize("memory", range(62, 90, 3))
@pytest.mark.parametrize("settings", [[], ["train.tile_tokens=1000"], ["train.lr={llm: 1e-5, tower: 1e-5}"]])
def test_a_narrow_llm_takes_the_longest_micro_batches_that_fit(narrow, settings, memory):
    def planned(*own):
        config, family = narrow("train.batch_size=10000", *settings, *own)
        return MemoryPlanner(family, config, {}).estimate(config, 1, memory * 2**30)

    chosen = planned()
    assert chosen.tokens == 16384 or not chosen.policy.checkpointed_layers
    assert chosen.tokens == 32768 or planned(f"train.max_tokens={chosen.tokens + 2048}").policy.checkpointed_layers


@pytest.mark.parametrize("settings", [["model.lora={}"], ["train.recompute=false"]])
def test_some_runs_keep_room_to_spare(narrow, settings):
    config, family = narrow(*settings)
    planner = MemoryPlanner(family, config, {})
    assert {planner.settled(config, 1, gib * 2**30).train.max_tokens for gib in range(40, 120, 4)} == {16384, None}


def test_the_data_changes_none_of_the_choices(narrow):
    config, family = narrow("video.max_frames=4096", "train.batch_size=16", "train.lr={llm: 1e-5, tower: 1e-5}")
    planners = [MemoryPlanner(family, config, {}, sizes) for sizes in (None, step_sizes(config))]
    for gib in range(60, 100):
        in_training, in_plan = (planner.settled(config, 1, gib * 2**30) for planner in planners)
        assert in_training == in_plan


@pytest.mark.parametrize(
    ("memory", "settings", "frames"),
    [(80, [], 32), (5, [], 16), (3, [], 4), (3, ["video.chunk_frames=32"], 32), (3, ["train.lr.tower=null"], 32)],
)
def test_a_trained_tower_takes_shorter_chunks_on_a_small_card(configure, tmp_path, memory, settings, frames):
    for part in (tf.SiglipVisionConfig(), tf.SiglipImageProcessor()):
        part.save_pretrained(tmp_path)
    given = f"model.tower={tmp_path}", TOWER_TRAINS, "video={}", "train.precision=bf16", *settings
    config, family = resolve_run(configure(*given))
    assert MemoryPlanner(family, config, {}).settled(config, 1, memory * 2**30).video.chunk_frames == frames


@pytest.mark.parametrize(
    ("memory", "settings", "frames"),
    [(80, [], 64), (0.01, [], 32), (80, ["video.chunk_frames=32"], 32), (80, [TOWER_TRAINS], 32)],
)
def test_a_frozen_tower_of_qwens_takes_longer_chunks_on_a_large_card(released, memory, settings, frames):
    config, family = resolve_run(released("qwen3_vl", "video={}", *settings))
    assert MemoryPlanner(family, config, {}).settled(config, 1, memory * 2**30).video.chunk_frames == frames


def test_a_teachers_weights_leave_no_room_for_longer_chunks(released):
    config, family = resolve_run(released("qwen3_vl", "video={}"))
    with mock.patch.object(Objective, "memory_use", return_value=MemoryUse(other_weights=40 << 30)):
        assert MemoryPlanner(family, config, {}).settled(config, 1, 80 * 2**30).video.chunk_frames == 32


def test_a_towers_graph_counts_beside_the_llms_activations_where_it_is_kept(plan):
    small = TOWER_TRAINS, "train.batch_size=8", "video.max_frames=32"
    assert gib(plan(8, 80, *small)[1], "tower's activations") > [1]
    for change in ("video.chunk_frames=16", "train.recompute=true"):
        assert not gib(plan(8, 80, *small, change)[1], "tower's activations")


def test_chunks_stay_long_where_shorter_ones_would_not_make_the_run_fit(configure, tmp_path):
    for part in (tf.SiglipVisionConfig(), tf.SiglipImageProcessor()):
        part.save_pretrained(tmp_path)
    too_long = "video={max_frames: 16000}", "data.max_sample_tokens=100000000", "train.recompute=false"
    config, family = resolve_run(configure(f"model.tower={tmp_path}", TOWER_TRAINS, *too_long))
    planner = MemoryPlanner(family, config, {})
    assert not planner.estimate(config, 1, 16 * 2**30).fits
    assert planner.settled(config, 1, 16 * 2**30).video.chunk_frames == 32
