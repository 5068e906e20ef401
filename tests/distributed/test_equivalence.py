"""A run is a function of its config and data: every way of running it gives plain torch's losses and norms."""

import pytest

from support.runs import OFFLOAD, assert_same_run

MODES = {
    "stage0": ["zero.stage=0"],
    "stage1": ["zero.stage=1"],
    "stage1-offload": ["zero.stage=1", "zero.offload_optimizer=cpu"],
    "stage2": ["zero.stage=2"],
    "stage2-offload": ["zero.stage=2", "zero.offload_optimizer=cpu"],
    "stage3": [],
    "stage3-offload": OFFLOAD,
}
# Two samples an update leave a third rank with nothing. Five, unpacked, give the ranks unequal numbers of rows.
SHAPES = {"packed": (2, 4096), "unpacked": (5, 1)}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [1, 2, 3])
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
    "llm", ["llama-untied", "qwen2", "qwen3-untied", "mistral", "mistral-untied", "gemma2", "lfm2"]
)
def test_llm_architectures(train, configure, plain, model, llm):
    settings = f"model.llm={model(llm)}", "train.batch_size=5", "train.steps=2"
    metrics = train(2, configure(*settings, *OFFLOAD, "train.recompute=true"))
    assert_same_run(metrics, plain(*settings))
    # Capped attention and convolutions over tokens cannot be packed.
    assert (metrics[0]["rows"] == 1) == (llm not in ("gemma2", "lfm2"))


@pytest.mark.parametrize("tower", ["clip", "dinov2", "open_clip"])
def test_towers(train, configure, plain, model, tower):
    settings = (
        f"model.tower={'open_clip:' * (tower == 'open_clip')}{model(tower)}",
        "train.batch_size=5",
        "train.steps=2",
    )
    assert_same_run(train(2, configure(*settings, *OFFLOAD)), plain(*settings))


@pytest.mark.parametrize("mode", ["stage2", "stage3-offload"])
@pytest.mark.parametrize("rates", ["{connector: 1e-2}", "{llm: 1e-2}"])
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


@pytest.mark.parametrize("mode", MODES)
def test_bf16_agrees_to_its_rounding(train, configure, plain, mode):
    metrics = train(2, configure(*MODES[mode], "train.precision=bf16", "train.batch_size=5", "train.max_tokens=100"))
    assert_same_run(metrics, plain("train.batch_size=5"), tolerance=5e-2)
