"""A run is a function of its config and data: every way of running it gives plain torch's losses and norms."""

import itertools

import pytest

from support.runs import OFFLOAD, assert_same_run, exhaustive
from vidllm.errors import VidllmError

pytestmark = pytest.mark.nccl

MODES = {
    "stage0": ["zero.stage=0"],
    "stage1": ["zero.stage=1"],
    "stage1-offload": ["zero.stage=1", "zero.offload_optimizer=cpu"],
    "stage2": ["zero.stage=2"],
    "stage2-offload": ["zero.stage=2", "zero.offload_optimizer=cpu"],
    "stage3": [],
    "stage3-offload": OFFLOAD,
}
# Two samples a step leave a third rank with nothing. Five, unpacked, give the ranks unequal numbers of micro-batches.
SHAPES = {"packed": (2, 4096), "unpacked": (5, 1)}


def matrix():
    """Every pair of settings comes together in the default run. The other combinations are marked `exhaustive`."""
    for (row, mode), count, (column, shape) in itertools.product(enumerate(MODES), (1, 2, 3), enumerate(SHAPES)):
        skips_reduction = (count, mode) == (1, "stage3")  # Its gradients add up on a path of their own.
        marks = [] if skips_reduction or (row + count) % 2 == column else [pytest.mark.exhaustive]
        yield pytest.param(count, mode, shape, marks=[pytest.mark.smoke] if (count, mode) == (2, "stage3") else marks)


@pytest.mark.parametrize(("count", "mode", "shape"), list(matrix()))
def test_any_ranks_stage_offload_and_packing(train, configure, plain, count, mode, shape):
    batch, tokens = SHAPES[shape]
    metrics = train(count, configure(*MODES[mode], f"train.batch_size={batch}", f"train.max_tokens={tokens}"))
    assert_same_run(metrics, plain(f"train.batch_size={batch}"))
    assert (max(row["rows"] for row in metrics) == 1) == (shape == "packed")


@pytest.mark.parametrize(
    "speed",
    [
        ["train.max_tokens=100", "train.recompute=true", "video.chunk_frames=1", "data.workers=0"],
        ["video.chunk_frames=64", "video.connector_frames=64", "data.workers=3", "zero.offload_params=cpu"],
        ["train.kernels=plain", "video.connector_frames=1", "zero.offload_optimizer=cpu"],
        ["zero.config=null", "train.recompute=true", *OFFLOAD],
    ],
)
def test_speed_settings_change_nothing(train, configure, plain, speed):
    assert_same_run(train(2, configure("train.batch_size=5", *speed)), plain("train.batch_size=5"))


@pytest.mark.parametrize(
    "llm", ["qwen3-untied", "lfm2", *exhaustive("llama-untied", "qwen2", "mistral", "mistral-untied", "gemma2")]
)
def test_llm_architectures(train, configure, plain, model, llm):
    settings = f"model.llm={model(llm)}", "train.batch_size=5", "train.steps=2"
    metrics = train(2, configure(*settings, *OFFLOAD, "train.recompute=true"))
    assert_same_run(metrics, plain(*settings))
    # Capped attention and convolutions over tokens cannot be packed.
    assert (metrics[0]["rows"] == 1) == (llm not in ("gemma2", "lfm2"))


@pytest.mark.parametrize("mode", ["stage3-offload", *exhaustive("stage2")])
@pytest.mark.parametrize("rates", ["{connector: 1e-2}", "{llm: 1e-2, connector: null}"])
def test_a_part_without_a_rate_is_frozen(train, configure, plain, rates, mode):
    assert_same_run(train(2, configure(f"train.lr={rates}", *MODES[mode])), plain(f"train.lr={rates}"))


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_schedule_decay_and_clipping(train, configure, plain, schedule):
    settings = (
        f"train.schedule={schedule}",
        "train.warmup=2",
        "train.steps=6",
        "train.weight_decay=5",
        "train.clip=0.01",
    )
    metrics = train(2, configure(*settings, *OFFLOAD))
    assert_same_run(metrics, plain(*settings))
    assert [row["lr_connector"] for row in metrics[:3]] == pytest.approx([0, 5e-3, 1e-2])


@pytest.mark.parametrize(
    "mode", ["stage0", "stage2", "stage3-offload", *exhaustive("stage1", "stage1-offload", "stage2-offload", "stage3")]
)
def test_bf16_agrees_to_its_rounding(train, configure, plain, mode):
    metrics = train(2, configure(*MODES[mode], "train.precision=bf16", "train.batch_size=5", "train.max_tokens=100"))
    assert_same_run(metrics, plain("train.batch_size=5"), tolerance=5e-2)


def test_a_new_connector_is_frozen_only_on_purpose(train, configure):
    with pytest.raises(VidllmError, match="keep its random weights"):
        train(1, configure("train.lr={llm: 1e-2}"))
