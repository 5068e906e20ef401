"""Towers that see motion, newer image towers, and several towers joined, against transformers' own models."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import vidllm
from support import tiny
from support.towers import stock_clips
from vidllm.data.media.resizing import resize_image
from vidllm.families.loading import family_of
from vidllm.families.spec import resolve_model_spec


def frames_for(tower, count, seed=0):
    edge = tower.preprocessing.resize.height
    return tiny.pictures(count, seed, edge, edge)


@pytest.mark.parametrize("name", ["vjepa2", "videomae"])
@settings(max_examples=8)
@given(st.lists(st.integers(1, 15), min_size=1, max_size=3), st.integers(1, 20))
def test_each_clip_of_each_video_is_encoded_alone(model, name, lengths, chunk):
    tower = vidllm.load_tower(model(name))
    videos = [frames_for(tower, length, seed) for seed, length in enumerate(lengths)]
    with torch.no_grad():
        expected = torch.cat([stock_clips(model(name), video, tower.window) for video in videos])
    torch.testing.assert_close(vidllm.StreamingEncoder(tower, chunk)(*videos), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["dinov3", "siglip2"])
def test_an_image_towers_features_are_the_librarys(model, name):
    tower = vidllm.load_tower(model(name))
    pictures = list(map(Image.fromarray, tiny.pictures(3, 0, 60, 60)))
    inputs = tf.AutoImageProcessor.from_pretrained(model(name))(pictures, return_tensors="pt")
    states = tf.AutoModel.from_pretrained(model(name))(**inputs, output_hidden_states=True).hidden_states[-2]
    frames = np.stack([resize_image(picture, tower.preprocessing.resize) for picture in pictures])
    found = vidllm.StreamingEncoder(tower, 2)(frames)
    assert (found - states[:, -25:]).norm() < 0.01 * found.norm()  # Their processors resize with torch, not Pillow.


@pytest.mark.parametrize("name", ["vjepa2", "videomae", "dinov3", "siglip2"])
def test_a_saved_tower_gives_the_same_features(model, name, tmp_path):
    tower = vidllm.load_tower(model(name))
    tower.save(tmp_path)
    again = vidllm.load_tower(tmp_path)
    assert again.preprocessing == tower.preprocessing
    assert torch.equal(*(vidllm.StreamingEncoder(each)(frames_for(tower, 5)) for each in (tower, again)))


def test_joined_towers_give_each_frame_its_own_features_and_its_clips(configure, model, tmp_path):
    clips = "model.connector={type: perceiver, tokens: 2, clip_frames: 4}"
    config = configure(f"model.tower=[{model('siglip')}, {model('vjepa2')}]", clips)
    tower = family_of(resolve_model_spec(config.model, True)).load_tower(torch.float32)
    frames = frames_for(tower, 8)
    of_images, of_clips = vidllm.StreamingEncoder(tower, 3)(frames).split([tiny.VISION["hidden_size"], 24], -1)
    torch.testing.assert_close(of_images, vidllm.StreamingEncoder(vidllm.load_tower(model("siglip")))(frames))
    smaller = F.interpolate(torch.tensor(frames).permute(0, 3, 1, 2).float(), 32, mode="bilinear", antialias=True)
    grids = stock_clips(model("vjepa2"), smaller.permute(0, 2, 3, 1), 4).mT.unflatten(2, (4, 4))
    expected = F.interpolate(grids, 5, mode="bilinear").flatten(2).mT.repeat_interleave(2, 0)
    torch.testing.assert_close(of_clips, expected, atol=1e-4, rtol=1e-4)


def test_a_size_that_would_shift_the_positions_is_refused(model, tmp_path):
    tf.AutoModel.from_pretrained(model("vjepa2")).save_pretrained(tmp_path)
    tf.VJEPA2VideoProcessor(crop_size=48).save_pretrained(tmp_path)
    with pytest.raises(vidllm.VidllmError, match="gives 48x48 images, but its model takes 32x32"):
        vidllm.load_tower(tmp_path)
