"""Towers give what their own library gives, with its own preprocessing."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import vidllm
from support import tiny
from support.reference import stock_tower
from vidllm.data.media.resizing import resize_image
from vidllm.vision.uploads import Uploads

TOWERS = [
    "siglip",
    "clip",
    "clip-vision",
    "dinov2",
    "open_clip",
    "open_clip-squash",
    "open_clip-longest",
    "open_clip-timm",
]


def named(model, name):
    return "open_clip:" * name.startswith("open_clip") + model(name)


def encode(tower, pictures, chunk=2):
    return vidllm.StreamingEncoder(tower, chunk)(
        np.stack([resize_image(p, tower.preprocessing.resize) for p in pictures])
    )


@pytest.fixture(scope="module")
def pictures():
    sizes = [(48, 64), (71, 45), (30, 53), (40, 40), (33, 91)]
    return [Image.fromarray(tiny.pictures(1, seed, *size)[0]) for seed, size in enumerate(sizes)]


@pytest.mark.parametrize("layer", [-2, -1])
@pytest.mark.parametrize("name", TOWERS)
def test_features_equal_the_librarys(model, pictures, name, layer):
    tower = vidllm.load_tower(named(model, name), layer)
    with torch.no_grad():
        torch.testing.assert_close(
            encode(tower, pictures), stock_tower(named(model, name), layer)[1](pictures), atol=1e-4, rtol=1e-4
        )
    assert not tower.training and not any(parameter.requires_grad for parameter in tower.parameters())


@pytest.mark.parametrize("name", TOWERS)
def test_a_saved_tower_gives_the_same_features_from_any_folder(model, pictures, name, tmp_path):
    tower = vidllm.load_tower(named(model, name))
    tower.save(tmp_path / "siglip")
    assert torch.equal(encode(vidllm.load_tower(tmp_path / "siglip"), pictures), encode(tower, pictures))


def test_the_tower_sees_at_most_a_chunk_and_stops_at_its_layer(model):
    tower, batches, beyond = vidllm.load_tower(model("siglip"), layer=1), [], []
    tower.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    tower.model.encoder.layers[1].register_forward_pre_hook(lambda *_: beyond.append(1))
    frames = tiny.pictures(11, height=40, width=40)
    features = vidllm.StreamingEncoder(tower, 4)(frames[:3], frames[3:])
    assert (batches, beyond) == ([4, 4, 3], [])
    torch.testing.assert_close(features, vidllm.StreamingEncoder(tower, 64)(frames))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_chunks_of_any_length_arrive_whole_and_in_order(kind):
    random = np.random.default_rng(0)
    chunks = [random.integers(256, size=(length, 5, 7, 3), dtype=np.uint8) for length in random.permutation(12) + 1]
    arrived = list(Uploads()((list(kind(chunk)) for chunk in chunks), torch.device("cpu")))
    assert all(np.array_equal(one, other) for one, other in zip(arrived, chunks, strict=True))


def test_missing_weights_are_an_error(model, tmp_path):
    folder = shutil.copytree(model("clip-vision"), tmp_path / "clip")
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: tensor for name, tensor in weights.items() if "patch_embedding" not in name},
        folder / "model.safetensors",
    )
    with pytest.raises(vidllm.VidllmError, match=r"lacks weights: .*patch_embedding"):
        vidllm.load_tower(folder)
    folder = shutil.copytree(model("open_clip"), tmp_path / "open", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(vidllm.VidllmError, match="could not be loaded"):
        vidllm.load_tower(f"open_clip:{folder}")


def test_wrong_towers_are_explained(model):
    for name, layer, message in [
        (model("llama"), -2, "is a llama model"),
        (model("siglip"), 7, "Use -4 to 3"),
        ("open_clip:ViT-B-33/openai", -2, "Did you mean ViT-B-32"),
        ("open_clip:ViT-B-32", -2, "Its tags are openai"),
    ]:
        with pytest.raises(vidllm.VidllmError, match=message):
            vidllm.load_tower(name, layer)
