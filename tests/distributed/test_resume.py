"""The same command continues the run, with the losses of an unbroken one."""

import contextlib
import functools
import json
import os
import resource
import shutil
import signal
from unittest import mock

import pytest
from safetensors.numpy import load_file

import vidllm
from support import ranks as ranks_module
from support.data import ROWS, source
from support.faults import stopping_after
from support.runs import LORA, NVME, OFFLOAD, RUN, assert_same_run, exhaustive, in_three_jobs, read_lines
from vidllm.cli.pack import pack
from vidllm.data.processing.processor import Processor
from vidllm.errors import VidllmError
from vidllm.export.exporter import export_model

STAGE = {number: (f"zero.stage={number}",) for number in range(4)}


@pytest.mark.parametrize(
    ("settings", "jobs"),
    [
        ((), [(2, OFFLOAD), (2, OFFLOAD), (3, STAGE[3])]),
        ((), [(2, STAGE[0]), (1, STAGE[0]), (2, OFFLOAD)]),
        ((), [(2, STAGE[1]), (2, STAGE[1]), (3, (*STAGE[2], OFFLOAD[0]))]),
        ((LORA,), [(3, OFFLOAD), (1, OFFLOAD), (1, OFFLOAD)]),
        ((LORA,), [(2, (*STAGE[2], OFFLOAD[0])), (2, (*STAGE[2], OFFLOAD[0])), (1, STAGE[0])]),
        (("train.lr={connector: 1e-2}",), [(2, STAGE[3]), (2, STAGE[3]), (1, STAGE[2])]),
        # By default one rank keeps all its weights whole, and these tests' own DeepSpeed file keeps none so.
        ((), [(2, STAGE[3]), (1, ["zero.config=null"]), (1, ["zero.config=null"])]),
        *exhaustive(((LORA,), [(1, STAGE[3]), (1, ["zero.config=null"]), (1, STAGE[3])])),
    ],
)
@pytest.mark.nccl
def test_any_ranks_and_stage_continue_the_run(train, configure, unbroken, tmp_path, settings, jobs):
    metrics, expected = in_three_jobs(train, configure, tmp_path, settings, jobs), unbroken(*settings)
    assert_same_run(metrics, expected, 1e-4)
    assert [row["lr_connector"] for row in metrics] == [row["lr_connector"] for row in expected]
    assert (tmp_path / "checkpoint-6/llm").exists() == (not settings)


@contextlib.contextmanager
def compiling_nothing():
    with mock.patch("deepspeed.ops.op_builder.builder.OpBuilder.jit_load") as compiling:
        yield
    assert not compiling.called


@pytest.mark.exhaustive
def test_a_conversion_is_announced_and_compiles_nothing(train, configure):
    train(2, config := configure(*RUN), functools.partial(stopping_after, 5))
    with contextlib.closing(ranks_module.Ranks(1)) as new:  # DeepSpeed remembers what a process has compiled.
        assert "Converting the optimizer's state" in new.run(ranks_module.train, config, compiling_nothing)[0]


@pytest.mark.smoke
def test_a_folder_with_pattern_characters_resumes_on_any_ranks(train, configure, unbroken, tmp_path):
    metrics = in_three_jobs(train, configure, tmp_path / "qwen+siglip [1]", (), [(2, ()), (2, ()), (1, ())])
    assert_same_run(metrics, unbroken(), 1e-4)


@pytest.mark.parametrize("zero", [STAGE[0], STAGE[2], OFFLOAD])
@pytest.mark.one_case
def test_bf16_keeps_its_fp32_masters(train, configure, tmp_path, zero):
    """These betas' powers are exact. DeepSpeed's CPU Adam multiplies them up, but takes `pow` after a resume."""
    settings = "train.precision=bf16", "train.lr={connector: 1e-3, llm: 5e-4}", "train.betas=[0.875, 0.9375]"
    metrics = in_three_jobs(train, configure, tmp_path, settings, [(1, zero)] * 3)
    assert_same_run(metrics, train(1, configure(*RUN, *settings, *zero)), 1e-5)


@pytest.mark.nvme
@pytest.mark.parametrize(("settings", "jobs"), [((LORA,), [(2, NVME)] * 3), ((), [(2, OFFLOAD), (1, NVME), (1, NVME)])])
def test_nvme_continues_the_run(train, configure, unbroken, model, tmp_path, settings, jobs):
    settings = *settings, f"model.llm={model('wide')}"
    assert_same_run(in_three_jobs(train, configure, tmp_path, settings, jobs), unbroken(*settings), 2e-4)


@contextlib.contextmanager
def killed_in_the_second_save():
    """By then the optimizer has moved on from the first checkpoint, in its swap files too."""
    from vidllm.distributed.zero import optimizer_state

    real, saves = optimizer_state.save, []

    def save(*arguments):
        real(*arguments)
        saves.append(arguments)
        if len(saves) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(optimizer_state, "save", save):
        yield


@pytest.mark.nvme
def test_nvme_continues_after_a_kill(train, configure, unbroken, model, tmp_path):
    from support.ranks import Job

    wide = f"model.llm={model('wide')}"
    config = configure(*RUN, wide, *NVME, "checkpoint.every=2", f"output_dir={tmp_path}")
    assert -signal.SIGKILL in Job(2, config, killed_in_the_second_save).wait()
    assert [path.name for path in tmp_path.glob("checkpoint*")] == ["checkpoint-2"]
    before = read_lines(tmp_path / "metrics.jsonl")
    assert_same_run(metrics := train(2, config), unbroken(wide), 2e-4)
    assert metrics[:2] == before[:2]


@contextlib.contextmanager
def recording_reads(file):

    real = Processor.plan

    def make(self, sample, read):
        with file.open("a") as stream:
            print(sample.id, file=stream)
        return real(self, sample, read)

    with mock.patch.object(Processor, "plan", make):
        yield


def test_shards_resume_and_nothing_is_read_twice(train, configure, unbroken, tmp_path):
    pack(configure(), tmp_path / "shards", False, 3)
    shards = f"data.train=[{{path: {tmp_path / 'shards'}}}]"
    config = configure(*RUN, shards)
    train(1, config, functools.partial(stopping_after, 5))
    assert_same_run(train(1, config, functools.partial(recording_reads, tmp_path / "read")), unbroken(shards), 1e-5)
    assert len((tmp_path / "read").read_text().split()) == 3


@pytest.fixture(scope="module")
def halfway(train, configure):
    """A run that has checkpoints 3 and 4."""
    config = configure(*RUN, "checkpoint.every=1")
    train(2, config, functools.partial(stopping_after, 4))
    return config.output_dir


@pytest.fixture
def again(configure, halfway, tmp_path):
    return functools.partial(configure, *RUN, f"output_dir={shutil.copytree(halfway, tmp_path / 'run')}")


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("pattern", "spoil"),
    [
        ("engine/*rank_1*optim*", lambda file: file.unlink()),
        ("llm/*.safetensors", flip_a_bit),
        ("vidllm.json", lambda file: file.write_text("{")),
    ],
)
@pytest.mark.one_case
def test_a_damaged_checkpoint_gives_way_to_the_one_before(ranks, again, unbroken, pattern, spoil):
    from support import ranks as pool

    config = again()
    spoil(next((config.output_dir / "checkpoint-4").glob(pattern)))
    said = ranks(2).run(pool.train, config)[0]
    assert "checkpoint-4 is damaged" in said and f"Resuming from {config.output_dir}/checkpoint-3" in said
    assert_same_run(read_lines(config.output_dir / "metrics.jsonl"), unbroken(), 1e-4)


@contextlib.contextmanager
def files_up_to(size):
    """To the writer, this limit is as a full disk."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("size", [30_000, 130_000], ids=["in the weights", "in the optimizer"])
@pytest.mark.one_case
def test_a_full_disk_spoils_nothing(train, again, unbroken, size):
    from support.ranks import Job

    config = again("checkpoint.keep=1")
    job = Job(2, config, functools.partial(files_up_to, size))
    assert all(job.wait()) and job.errors().count("the disk may be full") == 1 and "Traceback" not in job.errors()
    assert sorted(path.name for path in config.output_dir.glob("checkpoint*")) == ["checkpoint-3", "checkpoint-4"]
    assert_same_run(train(2, config), unbroken(), 1e-4)
    assert [path.name for path in config.output_dir.glob("*checkpoint*")] == ["checkpoint-6"]


def test_metrics_that_an_editor_saved_are_kept(train, again, unbroken):
    file = (config := again()).output_dir / "metrics.jsonl"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().rstrip().replace(b"\n", b"\r\n"))
    with contextlib.suppress(ValueError):  # The tests' own reader takes no byte-order mark.
        train(2, config)
    assert_same_run([json.loads(line) for line in file.read_bytes().splitlines()], unbroken(), 1e-4)


def test_changes_that_would_alter_the_run_are_refused(train, again, model, data, tmp_path):
    for change, message in [
        ("train.lr.llm=1e-4", r"train\.lr\.llm was 0\.003 and is now 0\.0001\n.* model\.init_from="),
        ("train.steps=9", r"train\.steps 6"),
        (source(tmp_path, ROWS[::-1], data), r"data\.train have changed"),
        (LORA, r"model\.lora\.rank was null and is now 4"),
        (f"model.tower={model('clip')}", "built on other weights"),
        (f"model.llm={model('mistral')}", "built on other weights, those of .*llama"),
    ]:
        with pytest.raises(VidllmError, match=message):
            train(2, again(change))


def test_speed_settings_moved_data_and_a_time_limit_are_allowed(train, again, unbroken, data, tmp_path):
    moved = source(tmp_path, ROWS, shutil.copytree(data, tmp_path / "media"))
    speed = "train.max_tokens=50", "video.chunk_frames=7", "data.workers=2", "train.recompute=true"
    config = again(moved, *speed, "train.time_limit=0.001")
    assert len(train(2, config)) == 5 and (config.output_dir / "checkpoint-5").exists()
    assert_same_run(train(2, config), unbroken(), 1e-4)


def test_a_failed_evaluation_costs_no_training_and_is_made_up_for(train, configure, data, tmp_path):
    unusable = source(tmp_path, [ROWS[0] | {"video": "train.json"}], data, "eval")
    config = configure(unusable, "eval={max_new_tokens: 0, before_training: false}")
    with pytest.raises(VidllmError, match=r"No sample of data\.eval"):
        train(2, config)
    before = read_lines(config.output_dir / "metrics.jsonl")
    mended = source(tmp_path, ROWS[:1], data, "eval"), "eval.max_new_tokens=0"
    after = train(2, configure(*mended, f"output_dir={config.output_dir}"))
    assert after[:3] == before[:3] and after[3].items() > before[3].items() and len(after) == 4
    assert after[3]["eval_loss"] == pytest.approx(train(1, configure(*mended))[3]["eval_loss"], rel=1e-4)


def test_bad_samples_are_judged_at_the_epochs_end_and_cost_no_training(train, configure, data, tmp_path):
    rows = [ROWS[5] | {"video": "gone.mp4"} if number in (5, 15) else ROWS[5] for number in range(30)]
    with pytest.raises(VidllmError, match="2 of 30 samples were dropped"):
        train(1, config := configure(source(tmp_path, rows, data), "train.batch_size=8", "train.steps=9"))
    assert (config.output_dir / "checkpoint-4").exists()


@pytest.mark.parametrize("mended", [True, False])
def test_after_a_stop_for_bad_samples_only_new_drops_count(train, configure, data, tmp_path, mended):
    media = shutil.copytree(data, tmp_path / "media")
    rows = [ROWS[5] | {"video": "gone.mp4"} if number % 8 in (1, 2, 3) else ROWS[5] for number in range(16)]
    config = configure(source(tmp_path, rows, media), "train.batch_size=8", "train.steps=3")
    with pytest.raises(VidllmError, match="3 of 8 samples were dropped"):
        train(1, config)
    if mended:
        shutil.copy(media / "1s.mp4", media / "gone.mp4")
        assert len(train(1, config)) == 3
    else:
        with pytest.raises(VidllmError, match="samples were dropped"):
            train(1, config)


def test_a_finished_run_is_left_alone(train, configure, tmp_path):
    epochs = functools.partial(configure, "train.steps=null", "train.batch_size=5", f"output_dir={tmp_path}")
    first = train(1, epochs("checkpoint.every=1"))
    with pytest.raises(VidllmError, match="would skip samples"):
        train(1, epochs("train.epochs=2"))
    shutil.rmtree(tmp_path / "checkpoint-2/engine")
    assert train(1, epochs()) == first


def test_init_from_may_move_but_not_change(train, configure, halfway, model, tmp_path):
    export_model(halfway, tmp_path / "first")
    export_model(halfway / "checkpoint-3", tmp_path / "other")

    def tuning(start, *more):
        return configure(f"model={{init_from: {tmp_path / start}}}", LORA, *more)

    expected, folder = train(1, tuning("first")), f"output_dir={tmp_path / 'run'}"
    train(1, tuning("first", folder, "train.steps=2"))
    for change, message in [
        (["other"], r"model\.init_from was"),
        (["first", f"model.llm={model('qwen2')}"], "other weights"),
    ]:
        with pytest.raises(VidllmError, match=message):
            train(1, tuning(*change, folder))
    (tmp_path / "first").rename(tmp_path / "moved")
    assert_same_run(train(1, tuning("moved", folder)), expected, 1e-5)


@pytest.mark.parametrize("stage", range(4))
def test_frozen_weights_are_never_saved(train, configure, model, stage):
    train(1, config := configure(LORA, *STAGE[stage], "train.steps=1"))
    saved = b"".join(file.read_bytes() for file in (config.output_dir / "checkpoint-1").rglob("*.*"))
    frozen = load_file(f"{model('llama')}/model.safetensors")
    assert [name for name, weight in frozen.items() if weight.tobytes()[:64] in saved] == []


def test_a_checkpoint_knows_its_base_and_its_format(train, configure, model, tmp_path):
    base = shutil.copytree(model("llama"), tmp_path / "base")
    train(1, config := configure(LORA, f"model.llm={base}", "train.steps=1"))
    checkpoint = config.output_dir / "checkpoint-1"
    assert (
        sum(file.stat().st_size for file in checkpoint.rglob("*.*")) < 1.5 * (base / "model.safetensors").stat().st_size
    )
    flip_a_bit(base / "model.safetensors")
    with pytest.raises(VidllmError, match="have changed since"):
        vidllm.load(checkpoint)
    manifest = json.loads((checkpoint / "vidllm.json").read_text())
    (checkpoint / "vidllm.json").write_text(json.dumps(manifest | {"format": manifest["format"] + 1}))
    with pytest.raises(VidllmError, match="Upgrade vidllm"):
        vidllm.load(checkpoint)


@contextlib.contextmanager
def renamed_attribute():
    """As if a later version called the model's `chunked` something else."""
    from vidllm.model.video_llm import VideoLLM

    real = VideoLLM.__init__

    def build(self, *arguments):
        real(self, *arguments)
        vars(self)["chunked"] = self._modules["bridge"] = self._modules.pop("chunked")

    with mock.patch.object(VideoLLM, "__init__", build):
        yield


def test_a_run_continues_on_other_ranks_after_the_models_attributes_are_renamed(train, again, unbroken):
    config = again()
    assert_same_run(train(1, config, renamed_attribute), unbroken(), 1e-4)
    assert "bridge.connector." in (config.output_dir / "checkpoint-6/engine/layout.json").read_text()
