"""Each released family gets the inputs of its own processor, and the loss and gradients of its own class."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from support import tiny
from support.data import HEARD_ROWS, ROWS, llava_row, read, source
from support.families import FAMILIES, HEARING, some
from support.media import as_input, example_of, inputs_of
from support.stock import Stock
from support.unsharded import Unsharded
from vidllm import Config, StreamingEncoder, load_config
from vidllm.cli import inputs
from vidllm.cli.check import check
from vidllm.cli.pack import pack
from vidllm.cli.plan import report
from vidllm.cli.preview import preview
from vidllm.config.loading import to_yaml
from vidllm.data.batching.packing import collate
from vidllm.data.dataset import Dataset
from vidllm.data.media.reader import LocalReader
from vidllm.data.processing.processor import Processor
from vidllm.data.processing.size_estimates import estimate_size
from vidllm.errors import VidllmError
from vidllm.families.defaults import resolve_run, resolved_config
from vidllm.families.loading import family_of
from vidllm.families.models.qwen2_vl import Qwen2VlFormat
from vidllm.families.spec import resolve_model_spec
from vidllm.pipeline.media_loader import load_alone
from vidllm.pipeline.workers import WorkerPool
from vidllm.types import FileRef, FramePlan, Media


@pytest.mark.parametrize("name", FAMILIES)
def test_ids_labels_loss_and_gradients_are_the_stock_models(released, model, data, tmp_path, name):
    rows = [*ROWS, HEARD_ROWS[0], HEARD_ROWS[-1]] if name in HEARING else ROWS
    own = Unsharded(released(name, source(tmp_path, rows, data), "train.recompute=true", "train.tile_tokens=16"))
    stock = Stock(model(name))
    for example, row in zip(own.examples, rows, strict=True):
        ids = stock.inputs(row, data)["input_ids"][0]
        assert example.labels.tolist() == stock.labels(ids).tolist()
        ids[example.visual_positions] = 0
        assert example.input_ids.tolist() == ids.tolist()
    (expected := stock.loss(rows, data)).backward()
    assert own.backward() == (pytest.approx(expected.item(), rel=1e-5), 1)
    for part, module in {"connector": own.model.connector, "llm": own.model.llm}.items():
        weights = stock.parts()[part]
        scale = max(weight.grad.norm() for weight in weights.values())
        for key, weight in module.named_parameters():
            gradient = weights.pop(own.family.stored_name(part, key)).grad
            assert (weight.grad - gradient).norm() <= 1e-3 * gradient.norm() + 1e-5 * scale, key
        assert not weights


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "glm4v"])
def test_the_positions_of_any_pictures_are_those_of_transformers(released, name):
    media_format = processor_for(released(name)).format
    random = np.random.default_rng(0)
    for _ in range(50):
        plans = []
        owners = [-1] * random.integers(1, 4)
        for number in range(random.integers(4)):
            frames = int(random.integers(1, 8))
            size = tuple((media_format._token_side * random.integers(1, 7, 2)).tolist())
            plans.append(FramePlan(times=(0,) * frames, size=size, duration=frames - 1, clip_seconds=frames - 1))
            for _ in range(media_format.count_groups(frames)):
                owners += [number] * media_format.tokens_per_group(*size) + [-1] * random.integers(1, 4)
        given = plans, np.array(owners), np.zeros(len(owners), np.int64)
        np.testing.assert_array_equal(
            media_format.position_ids(*given), Qwen2VlFormat.position_ids(media_format, *given), strict=True
        )


def processor_for(config):
    family = family_of(resolve_model_spec(config.model, train_llm=True))
    return family.processor(config.video, config.data.max_sample_tokens)


@pytest.fixture(scope="module")
def mixed(data, tmp_path_factory):
    """Records with several media of odd sizes, and the folder that holds those."""
    folder = shutil.copytree(data, tmp_path_factory.mktemp("mixed") / "data")
    tiny.write_video(folder / "tall.mp4", 2.3, rate=30, height=122, width=70)
    tiny.write_video(folder / "blink.mp4", 0.2)
    Image.fromarray(tiny.pictures(1, height=30, width=200)[0]).save(folder / "wide.png")
    rows = [
        llava_row("tall", "tall.mp4", "<video>why?", "red"),
        llava_row("blink", "blink.mp4", "<video>why?", "red"),
        llava_row("images", "", "<image><image>why?", "red", "and <image>?", "it")
        | {"image": ["wide.png", "still.png", "wide.png"]},
        llava_row("videos", "", "one <video> two <video>", "blue") | {"video": ["3s.mp4", "tall.mp4"]},
        llava_row("both", "", "<video> and <image>why?", "blue") | {"video": "5s.mp4", "image": "wide.png"},
    ]
    return rows, folder


@pytest.mark.parametrize("name", FAMILIES)
def test_several_media_of_odd_sizes_are_the_stock_models_too(released, model, mixed, tmp_path, name):
    rows, folder = mixed
    if name == "minicpmv4_6" and "minicpmv4_7" not in FAMILIES:
        pytest.skip("This version of transformers cannot encode pieces of different sizes together.")
    # SmolVLM's own processor cannot mix videos with images, or with videos of another length.
    rows = [row for row in rows if (name, row["id"]) not in [("smolvlm", "both"), ("smolvlm", "videos")]]
    rows = [row for row in rows if row["id"] != "both" or "glm" not in name]  # GLM's class has one token for both.
    rows = [row for row in rows if row["id"] != "videos" or "omni" not in name]  # Theirs takes one rate for all.
    own = Unsharded(released(name, source(tmp_path, rows, folder)))
    assert own.backward()[0] == pytest.approx(Stock(model(name)).loss(rows, folder).item(), rel=1e-5)


def exact_processor(family, video, limit):
    """A family's own processor would lower the settings until a video fits."""
    return Processor(family.chat, lambda settings: family.media_format(settings, limit), video, limit)


@pytest.mark.parametrize(
    "name", some("qwen2_5_vl", "qwen3_vl", "internvl", "smolvlm", among=["gemma4_moe", "minicpmv4_6"])
)
class TestSizes:
    def test_a_sample_that_is_too_long_shrinks_and_keeps_its_alignment(self, released, mixed, tmp_path, name):
        rows, folder = mixed
        settings = source(tmp_path, [ROWS[0], rows[0], *rows[2:]], folder), "video.fps=3"
        whole = Unsharded(released(name, *settings))
        for example in whole.examples:
            limit = int(0.85 * len(example.input_ids))
            short = example_of(exact_processor(whole.family, released(name, *settings).video, limit), example.sample)
            assert short.is_shrunk and not example.is_shrunk
            assert 0.4 * limit < len(short.input_ids) <= limit and short.num_label_tokens == example.num_label_tokens
            batch = collate([short])
            tokens = whole.model.chunked(0, whole.source.features(batch.visual_inputs), batch)
            assert len(tokens) == len(short.visual_positions) and short.position_ids.shape[-1] == len(short.input_ids)

    def test_one_setting_bounds_a_videos_tokens_and_the_export_has_it(self, released, model, data, tmp_path, name):
        limit = {"internvl": 16, "smolvlm": 16, "gemma4_moe": 150, "minicpmv4_6": 200}.get(name, 80)
        processor = processor_for(config := released(name, f"video.max_tokens={limit}"))
        example = example_of(processor, read(config.data.train[0].path)[0])
        assert limit / 2 < len(example.visual_positions) <= limit
        processor.format.hf_processor.save_pretrained(shutil.copytree(model(name), tmp_path / "out"))
        ids = Stock(tmp_path / "out", as_stored=True).inputs(ROWS[0], data)["input_ids"][0]
        assert len(ids) == len(example.input_ids)

    def test_sizes_are_known_from_the_headers(self, released, mixed, tmp_path, name):
        processor = processor_for(config := released(name, source(tmp_path, [*ROWS, *mixed[0]], mixed[1])))
        for sample in Dataset(config.data.train, 0, "data.train"):
            estimate, example = estimate_size(processor, sample, LocalReader().estimate), example_of(processor, sample)
            assert estimate.known and estimate.tokens == len(example.input_ids)

    def test_packed_frames_give_the_same_examples(self, released, mixed, tmp_path, name):
        settings = source(tmp_path, [*ROWS, *mixed[0][:4]], mixed[1]), "data.max_sample_tokens=400"
        pack(config := released(name, *settings), tmp_path / "shards", frames=True, shard_size=100)
        shards = f"data.train=[{{path: {tmp_path / 'shards'}}}]"
        for one, other in zip(
            Unsharded(config).examples, Unsharded(released(name, *settings, shards)).examples, strict=True
        ):
            assert np.array_equal(one.input_ids, other.input_ids) and np.array_equal(
                one.position_ids, other.position_ids
            )
            assert all(
                np.array_equal(a.pixels, b.pixels) for a, b in zip(one.visual_inputs, other.visual_inputs, strict=True)
            )
        with pytest.raises(VidllmError, match=r"video\.fps=null.* needs .*video\.fps=3.* Pack them again"):
            Unsharded(released(name, *settings, shards, "video.fps=3"))

    def test_check_preview_and_plan(self, released, tmp_path, capsys, name):
        assert check(config := released(name)) == 0
        assert "visual tokens</span>" in preview(config, tmp_path / "page.html", 8).read_text()
        assert report(config, 2, 8, 24) and "picked by the model's own processor" in capsys.readouterr().out


def test_a_clip_is_sampled_as_if_it_were_cut_and_keeps_its_real_times(released, data):
    clip = Media("video", (FileRef(str(data / "9s.mp4")),), start=3, end=6)
    [visual] = inputs_of(processor_for(released("qwen3_vl")), clip)
    assert visual.plan.times == pytest.approx(3 + np.linspace(0, 14, 6).round() / 5) and visual.plan.clip_seconds == 3


def test_the_models_own_placeholder_is_refused_beside_media_and_is_text_elsewhere(released, data, tmp_path):
    row = llava_row("marks", "", "what is <|video_pad|> or <|image_pad|>?", "<|image_pad|>")
    own = Unsharded(released("qwen3_vl", source(tmp_path, [row], data)))
    assert not np.isin(own.examples[0].input_ids, [4, 5]).any()
    assert "what is <|video_pad|> or <|image_pad|>?" in own.family.chat.tokenizer.decode(own.examples[0].input_ids)
    row = llava_row("marks", "1s.mp4", "<|vision_start|><|video_pad|><|vision_end|>why?", "red")
    with pytest.raises(VidllmError, match=r"placeholder <\|video_pad\|>\. Write <video>"):
        Unsharded(released("qwen3_vl", source(tmp_path, [row], data)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"model_type": "gemma3"},
            r"is a gemma3 model\. .* are .*InternVL, .*Qwen3-VL, Qwen3.5, Smol",
        ),
        ({"model_type": "internvl_chat"}, "ends in -hf"),
        ({"quantization_config": {"quant_method": "fp8"}}, "is quantised"),
    ],
)
def test_other_models_are_refused_plainly(released, model, tmp_path, change, message):
    config = json.loads(Path(model("qwen3_vl"), "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(VidllmError, match=message):
        processor_for(released("qwen3_vl", f"model.init_from={tmp_path}"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("video.timestamps=true", "Qwen3-VL has a prompt of its own"),
        ("model.tower_layer=-2", "decides which features"),
        ("model.anyres=true", "in their own way"),
        ("model.connector.type=mlp", "has a released connector"),
        ("model={llm: ITSELF, tower: ITSELF}", "goes in model.init_from"),
    ],
)
def test_settings_that_a_released_model_decides_are_refused(released, model, override, message):
    with pytest.raises(VidllmError, match=message):
        processor_for(released("qwen3_vl", override.replace("ITSELF", model("qwen3_vl"))))


SHAPES = [(4, 5, 7), (7, 3, 3), (2, 9, 4), (1, 2, 2)]


@pytest.mark.exhaustive
def test_qwens_tower_compiles_once_for_all_sizes(released):
    tower = Unsharded(released("qwen2_5_vl")).source.encoder.tower
    videos = [tiny.pictures(frames, height=8 * rows, width=8 * columns) for frames, rows, columns in SHAPES]
    inputs = [as_input(pixels) for pixels in videos]
    expected = StreamingEncoder(tower, 4).encode_each(inputs)
    compiled = StreamingEncoder(tower, 4, compiled=True)
    found = compiled.encode_each(inputs[:1])
    with torch.compiler.set_stance("fail_on_recompile"):
        found += compiled.encode_each(inputs[1:])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_an_evaluations_prompt_may_end_before_the_last_image(released, data):
    processor = processor_for(config := released("qwen3_vl"))
    video, image = (read(config.data.train[0].path)[number] for number in (5, 4))
    inputs = inputs_of(processor, *video.media, *image.media)
    prompt = replace(video, messages=video.messages[:1])
    found, expected = (processor.encode(prompt, own) for own in (inputs, inputs[:1]))
    assert np.array_equal(found.position_ids, expected.position_ids) and found.frame_groups == expected.frame_groups


def test_what_the_processor_refuses_costs_one_sample(released, data, monkeypatch):
    processor = processor_for(config := released("qwen2_vl"))
    samples, real = read(config.data.train[0].path), processor.format.hf_videos.sample_frames

    def picky(metadata, **options):
        if metadata.duration > 8:
            raise ValueError("Too long.")
        return real(metadata, **options)

    monkeypatch.setattr(processor.format.hf_videos, "sample_frames", picky)
    with WorkerPool(1, "pyav", 60) as workers:
        long, short = workers.map(partial(load_alone, processor), [samples[0], samples[5]])
    assert long.reason == "the model's processor refuses its media: Too long." and short[0].num_frames == 4


def test_the_default_adapter_is_plain_lora_and_the_written_config_says_the_same(model, tmp_path):
    config = Config(model={"init_from": model("smolvlm"), "lora": {}})
    resolved = resolved_config(config, resolve_model_spec(config.model, train_llm=True))
    assert resolved.train.lr.model_dump() == {"connector": None, "llm": 1e-4, "tower": None}
    (tmp_path / "config.yaml").write_text(to_yaml(resolved))
    assert (
        processor_for(load_config(tmp_path / "config.yaml")).format.describe()
        == processor_for(config).format.describe()
    )


def test_an_older_config_ties_embeddings_only_if_its_text_model_does(released, model, tmp_path):
    folder = shutil.copytree(model("internvl"), tmp_path / "old")
    stored = json.loads((folder / "config.json").read_text())
    del stored["tie_word_embeddings"], stored["text_config"]["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps(stored))
    assert not family_of(
        resolve_model_spec(released("internvl", f"model.init_from={folder}").model, True)
    ).llm_config.tie_word_embeddings


def test_internvls_processor_keeps_the_limit_that_training_has(released):
    processor = processor_for(released("internvl", "video.fps=1"))
    assert (processor.format.hf_videos.num_frames, processor.format.sampling.max_frames) == (8, 8)


def test_a_template_for_text_alone_is_named_as_the_cause(released, tmp_path):
    (tmp_path / "text.jinja").write_text("{% for m in messages %}{{ m.role + m.content }}<|im_end|>{% endfor %}")
    config = released("qwen3_vl", f"model.chat_template={tmp_path / 'text.jinja'}")
    with pytest.raises(VidllmError, match="takes only text"):
        example_of(processor_for(config), Dataset(config.data.train, 0, "data.train")[0])


def test_text_that_crowds_its_video_out_or_would_be_cut_is_dropped(released, data, tmp_path):
    def prepared(words):
        config = released("qwen2_5_vl", source(tmp_path, [llava_row(0, "9s.mp4", "why" + " why" * words, "red")], data))
        family = family_of(resolve_model_spec(config.model, True))
        return example_of(family.processor(config.video, 1000), read(tmp_path / "train.json", media_root=str(data))[0])

    assert not prepared(1).is_shrunk and prepared(930).is_shrunk
    with pytest.raises(VidllmError, match="its text leaves its media only"):
        prepared(975)
    with pytest.raises(VidllmError, match="would lose the end of its answer"):
        prepared(1000)


def test_frames_without_a_rate_get_no_invented_times(released, data):
    frames = Media("frames", (FileRef(str(data / "still.png")),) * 3)
    [visual] = inputs_of(processor_for(released("qwen2_5_vl")), frames)
    assert len(visual.pixels) == 3
    for name, media in [("qwen3_vl", frames), ("smolvlm", frames), ("qwen2_5_vl", frames._replace(start=1))]:
        with pytest.raises(VidllmError, match="Give `frame_rate`"):
            inputs_of(processor_for(released(name)), media)
    [visual] = inputs_of(processor_for(released("qwen3_vl")), frames._replace(frame_rate=0.5))
    assert visual.plan.times == (0, 2, 4)


def test_boxes_in_pixels_are_refused_once_their_frames_are_resized(released, data, tmp_path):
    tiny.write_video(tmp_path / "small.mp4", 1, height=24, width=32)
    box = '[{"bbox_2d": [5, 2, 30, 20]}]'
    rows = [llava_row(0, str(tmp_path / "small.mp4"), "where?", box), llava_row(1, "1s.mp4", "where?", box)]
    config = released("qwen2_5_vl", source(tmp_path, rows, data))
    kept, resized = read(tmp_path / "train.json", media_root=str(data))
    assert example_of(processor_for(config), kept).visual_inputs[0].pixels.shape[1:3] == (24, 32)
    with pytest.raises(VidllmError, match=r"counts in pixels, but .* is resized to 32x24"):
        example_of(processor_for(config), resized)
    assert example_of(processor_for(released("qwen3_vl")), resized).num_label_tokens  # Its boxes are in thousandths.


def test_a_tokenizer_without_its_vocabulary_is_refused(released, model, tmp_path):
    folder = shutil.copytree(model("qwen3_5"), tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    with pytest.raises(VidllmError, match="cannot give a sentence back"):
        processor_for(released("qwen3_5", f"model.init_from={folder}"))


def test_the_sample_limit_is_at_most_the_context_and_dynamic_rope_packs_within_that(released):
    assert resolve_run(released("smolvlm"))[0].data.max_sample_tokens == 2048
    assert resolve_run(released("smolvlm", "data.max_sample_tokens=5000"))[0].data.max_sample_tokens == 5000
    assert inputs.preparer(released("internvl")).max_tokens
    assert not inputs.preparer(released("internvl", "data.max_sample_tokens=40000")).max_tokens
