"""Start from a released LlavaOnevision model, or from LLaVA's projector."""

import pytest
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file

import vidllm
from support import tiny
from support.data import ROWS, Trap, llava_row, source
from support.media import inputs_of, video_at
from support.reference import stock_loss
from support.runs import OFFLOAD, assert_same_run
from support.stock import Stock
from support.unsharded import Unsharded
from vidllm.errors import VidllmError
from vidllm.export.exporter import export_model

# As the released models' processors have it: typed parts only, and a space before each end of turn.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<' + p.type + '>\n' }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GRIDS = [[tiny.EDGE * rows, tiny.EDGE * columns] for rows in (1, 2, 3) for columns in (1, 2, 3)]
SPELLINGS = {
    "old": {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head."}
    | {"model.vision_tower.": "vision_tower.vision_model.", "model.": ""},
    "new": {},
}


@pytest.fixture(scope="module", params=SPELLINGS)
def onevision(request, tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("released"), tiny.tokenizer()
    words.add_tokens(["<image>", "<video>"], special_tokens=True)
    config = tf.LlavaOnevisionConfig(
        vision_config=tf.SiglipVisionConfig(**tiny.VISION, intermediate_size=40, vision_use_head=False),
        text_config=tiny.LLMS["qwen2"](len(words)),
        image_token_index=len(words) - 2,
        video_token_index=len(words) - 1,
        image_grid_pinpoints=GRIDS,
        vision_aspect_ratio="anyres_max_2",
        tie_word_embeddings=request.param == "new",
    )
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    torch.manual_seed(0)
    model = tiny.shaken(tf.LlavaOnevisionForConditionalGeneration(config))
    config.save_pretrained(folder)
    stored = {}
    for name, tensor in model.named_parameters():
        new, old = next(((n, o) for n, o in SPELLINGS[request.param].items() if name.startswith(n)), ("", ""))
        stored[old + name.removeprefix(new)] = tensor.detach()
    save_file(stored, folder / "model.safetensors")
    size = {"size": {"height": tiny.EDGE, "width": tiny.EDGE}}
    pictures = (
        tf.LlavaOnevisionImageProcessor(**size, image_grid_pinpoints=GRIDS),
        words,
        tf.LlavaOnevisionVideoProcessor(**size),
    )
    tf.LlavaOnevisionProcessor(
        *pictures, num_image_tokens=25, vision_aspect_ratio="anyres_max_2", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def test_import_then_export_returns_the_same_tensors(train, configure, onevision, data, tmp_path):
    rows = [ROWS[0], ROWS[1], ROWS[5]]
    settings = f"model={{init_from: {onevision}}}", source(tmp_path, rows, data), "train.batch_size=3", "train.steps=1"
    config = configure(*settings, "train.lr={connector: 0, llm: 0}", *OFFLOAD)
    assert train(2, config)[0]["loss"] == pytest.approx(stock_loss(onevision, rows, data, None), rel=1e-3)
    before = tf.AutoModelForImageTextToText.from_pretrained(onevision).state_dict()
    for number, origin in enumerate([onevision, config.output_dir]):
        assert export_model(origin, tmp_path / str(number)) == "onevision"
        after = tf.AutoModelForImageTextToText.from_pretrained(tmp_path / str(number)).state_dict()
        assert before.keys() == after.keys()
        for name, tensor in before.items():
            assert after[name].dtype == tensor.dtype and torch.equal(after[name], tensor), name


def test_anyres_images_train_and_export_as_in_the_stock_model(train, configure, onevision, data, tmp_path):
    for name, (height, width) in {"large": (110, 118), "wide": (30, 100)}.items():  # The first is scaled down.
        Image.fromarray(tiny.pictures(1, height=height, width=width)[0]).save(tmp_path / f"{name}.png")
    rows = [
        llava_row("large", str(tmp_path / "large.png"), "<image>\nwhy?", "red"),
        ROWS[1],
        llava_row("two", "", "<image> and <image>", "blue") | {"image": [str(tmp_path / "wide.png"), "still.png"]},
        llava_row("wide", str(tmp_path / "wide.png"), "what is <image>?", "a ball"),
    ]
    settings = f"model={{init_from: {onevision}, anyres: true}}", "train.steps=2", "train.lr.tower=1e-3", *OFFLOAD
    config, stock = configure(*settings, source(tmp_path, rows, data)), Stock(onevision)
    stock.model.model.vision_tower.post_layernorm.requires_grad_(False)
    assert_same_run(train(2, config), stock.train(config))
    export_model(config.output_dir, tmp_path / "out")
    with torch.no_grad():
        assert Stock(tmp_path / "out").loss(rows, data) == pytest.approx(stock.loss(rows, data).item(), rel=1e-3)
    [image] = inputs_of(vidllm.load(tmp_path / "out").loaded.processor, video_at(tmp_path / "large.png"))
    assert len(image.pixels) == 10

    short = Unsharded(configure(*settings, source(tmp_path, rows[:1], data), "data.max_sample_tokens=60")).examples[0]
    assert len(short.visual_positions) == 26


def test_llavas_own_format_is_refused_with_a_pointer_to_its_conversion(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llava", "mm_vision_tower": "siglip"}')
    with pytest.raises(VidllmError, match="use llava-hf's conversion"):
        export_model(tmp_path, tmp_path / "out")


def test_a_llava_projector_starts_the_connector(train, configure, tmp_path):
    theirs = torch.nn.Sequential(torch.nn.Linear(24, 32), torch.nn.GELU(), torch.nn.Linear(32, 32)).half()
    torch.save(theirs.state_dict(prefix="model.mm_projector."), file := tmp_path / "mm_projector.bin")
    settings = f"model.init_from={file}", "train.lr={llm: 1e-3}", "train.steps=1"
    train(2, config := configure(*settings))
    ours = load_file(config.output_dir / "checkpoint-1/connector/model.safetensors")
    assert torch.equal(ours["linear_1.weight"], theirs[0].weight) and torch.equal(ours["linear_2.bias"], theirs[2].bias)

    torch.save({"model.mm_projector.0.weight": Trap(str(tmp_path / "ran"))}, file)
    with pytest.raises(VidllmError, match="would run its code"):
        train(2, configure(*settings))
    assert not (tmp_path / "ran").exists()
