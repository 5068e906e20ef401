"""Start from a released LlavaOnevision model, or from LLaVA's projector."""

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from support import tiny
from support.data import ROWS, Trap, source
from support.reference import stock_loss
from support.runs import OFFLOAD
from vidllm.errors import VidllmError
from vidllm.export import export_model

# As the released models' processors have it: typed parts only, and a space before each end of turn.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<video>\n' }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPELLINGS = {
    "old": {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head."}
    | {"model.vision_tower.": "vision_tower.vision_model.", "model.": ""},
    "new": {},
}


@pytest.fixture(scope="module", params=SPELLINGS)
def released(request, tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("released"), tiny.tokenizer()
    words.add_tokens(["<image>", "<video>"], special_tokens=True)
    config = tf.LlavaOnevisionConfig(
        vision_config=tf.SiglipVisionConfig(**tiny.VISION, intermediate_size=40, vision_use_head=False),
        text_config=tiny.LLMS["qwen2"](len(words)),
        image_token_index=len(words) - 2,
        video_token_index=len(words) - 1,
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
    pictures = tf.LlavaOnevisionImageProcessor(**size), words, tf.LlavaOnevisionVideoProcessor(**size)
    tf.LlavaOnevisionProcessor(*pictures, num_image_tokens=25, chat_template=TEMPLATE).save_pretrained(folder)
    return folder


def test_import_then_export_returns_the_same_tensors(train, configure, released, data, tmp_path):
    rows = [ROWS[0], ROWS[1], ROWS[5]]
    settings = f"model={{init_from: {released}}}", source(tmp_path, rows, data), "train.batch_size=3", "train.steps=1"
    config = configure(*settings, "train.lr={connector: 0, llm: 0}", *OFFLOAD)
    assert train(2, config)[0]["loss"] == pytest.approx(stock_loss(released, rows, data, None), rel=1e-3)
    before = tf.AutoModelForImageTextToText.from_pretrained(released).state_dict()
    for number, origin in enumerate([released, config.output_dir]):
        assert export_model(origin, tmp_path / str(number)) == "onevision"
        after = tf.AutoModelForImageTextToText.from_pretrained(tmp_path / str(number)).state_dict()
        assert before.keys() == after.keys()
        for name, tensor in before.items():
            assert after[name].dtype == tensor.dtype and torch.equal(after[name], tensor), name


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
