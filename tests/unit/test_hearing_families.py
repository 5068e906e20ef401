"""The families with a sound encoder of their own: long sounds, capped frames, and silent videos beside others."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers as tf
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from support import tiny
from support.data import ROWS, llava_row, source
from support.families import HEARING
from support.media import example_of, video_at
from support.stock import Stock
from support.unsharded import Unsharded
from vidllm.cli import inputs
from vidllm.errors import VidllmError
from vidllm.model.ops.frame_attention import FRAME_ATTENTION
from vidllm.types import Message, Sample

OMNI = HEARING[:2]


@pytest.mark.parametrize("name", HEARING)
def test_a_sound_of_over_a_minute_in_windows_is_the_stock_models_whole(released, model, tmp_path, name):
    tiny.write_sound(tmp_path / "long.wav", tiny.tune(64.317))
    tiny.write_sound(tmp_path / "short.wav", tiny.tune(0.13))
    rows = [llava_row(0, file, "<audio>why?", "red") for file in ("long.wav", "short.wav")]
    own, stock = Unsharded(released(name, source(tmp_path, rows, tmp_path))), Stock(model(name))
    assert own.examples[0].is_sound.sum() >= 64 * 13
    for example, row in zip(own.examples, rows, strict=True):
        [features] = own.source.features(example.visual_inputs)
        given = stock.inputs(row, tmp_path)
        mask = given.get("feature_attention_mask", given.get("input_features_mask"))
        hearing = stock.model if name in OMNI else stock.model.model
        expected = hearing.get_audio_features(given["input_features"], mask, return_dict=True)
        expected = expected.pooler_output[expected.attention_mask] if name not in OMNI else expected.last_hidden_state
        assert (own.model.connector.sound(features) - expected).abs().max() < 1e-3 * expected.std()


@pytest.mark.parametrize("name", OMNI)
def test_sounds_that_share_a_call_have_the_features_that_they_have_alone(released, name):
    tower = Unsharded(released(name)).source.audio_tower
    chance = np.random.default_rng(0)
    seconds = [3, 0.13, 0.5, 1, 70.02, 2.005, 0.99, 40, 90, *chance.uniform(0.1, 5, 8)]
    sounds = [chance.integers(-3000, 3000, int(16000 * length), np.int16) for length in seconds]
    calls = []
    with tower.audio_tower.register_forward_hook(lambda *_: calls.append(None)):
        together = tower.encode(sounds)
    assert len(calls) < len(sounds)
    for features, sound in zip(together, sounds, strict=True):
        torch.testing.assert_close(features, tower.encode([sound])[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", OMNI)
def test_the_sound_encoder_reads_no_value_on_the_host(released, name):
    """A tensor on the meta device has none."""
    tower = Unsharded(released(name)).source.audio_tower
    sounds = [np.zeros(samples, np.int16) for samples in (50_000, 33_333)]
    shapes = [features.shape for features in tower.encode(sounds)]
    with mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, {FRAME_ATTENTION: lambda _, q, *a, **k: (q, None)}):
        assert [features.shape for features in tower.to("meta").encode(sounds)] == shapes


@pytest.mark.parametrize("name", OMNI)
@pytest.mark.parametrize("frames", [2, 4, 18])
def test_frames_and_sound_stay_in_step_under_any_cap(released, model, data, tmp_path, name, frames):
    rows = [llava_row(0, "9s.mp4", "<video>why?", "red")]
    own = Unsharded(released(name, source(tmp_path, rows, data), f"video.max_frames={frames}"))
    assert own.backward()[0] == pytest.approx(
        Stock(model(name), fps=2, max_frames=frames).loss(rows, data).item(), 1e-5
    )
    [example] = own.examples
    times = example.position_ids[0, example.visual_positions]
    seen, heard, rate = times[~example.is_sound], times[example.is_sound], 25 if name == "qwen2_5_omni" else 13
    assert seen[0] == heard[0] and heard[-1] - heard[0] == pytest.approx(9 * rate, abs=1)
    assert seen[-1] - seen[0] == pytest.approx(9 * rate * (1 - 2 / frames), abs=1)


@pytest.mark.parametrize("name", OMNI)
def test_a_silent_video_beside_one_with_sound_has_the_positions_that_it_has_alone(released, data, name):
    processor = inputs.preparer(released(name)).processor

    def offsets(*files):
        media = tuple(video_at(data / file) for file in files)
        example = example_of(processor, Sample(0, "", "", (Message("user", "<video>" * len(files)),), media))
        positions = example.position_ids[:, example.visual_positions]
        return positions - positions[0, 0]

    heard, silent, both = offsets("3s.mp4"), offsets("5s.mp4"), offsets("3s.mp4", "5s.mp4")
    first, second = np.split(both, [heard.shape[1]], 1)
    assert np.array_equal(first, heard) and second - second[0, 0] == pytest.approx(silent, abs=1e-4)
    assert second.min() > first[0].max()


def test_only_a_model_without_a_sound_encoder_takes_whispers(released, model):
    whisper = f"model.audio_tower={model('whisper')}"
    with pytest.raises(VidllmError, match="has a sound encoder of its own"):
        inputs.preparer(released("gemma4", whisper))
    assert Unsharded(released("gemma4_moe", whisper)).backward()[0] > 0


def test_gemma_4s_llm_alone_takes_another_tower(configure, model, data, tmp_path):
    stock = Stock(model("gemma4"))
    llm = tf.Gemma4ForCausalLM(stock.model.config.text_config)
    llm.model.load_state_dict(stock.model.get_decoder().state_dict())
    llm.save_pretrained(tmp_path / "llm")
    stock.processor.tokenizer.chat_template = tiny.CHATML
    stock.processor.tokenizer.save_pretrained(tmp_path / "llm")
    own = Unsharded(configure(f"model.llm={tmp_path / 'llm'}"))
    texts = ROWS[1:4]
    alone = Unsharded(configure(f"model.llm={tmp_path / 'llm'}", source(tmp_path, texts, data)))
    assert alone.backward()[0] == pytest.approx(stock.loss(texts, data).item(), rel=1e-5)
    assert own.backward()[0] > 0 and own.model.connector.linear_1.weight.grad.any()
