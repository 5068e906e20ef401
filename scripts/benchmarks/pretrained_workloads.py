"""Pretrained video models with random weights, in their real shapes and formats."""

import copy
from pathlib import Path
from typing import Any

import hearing_workloads
import tokenizers
import transformers as tf
import videos
import workloads
from tokenizers.pre_tokenizers import ByteLevel


def _text(hidden: int, inner: int, layers: int, heads: int, kv_heads: int, sections: list[int]) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 1 << 18,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections},
    }


_VISION_2B = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}
# The model's type, whether its embeddings are tied, and the settings of its LLM and of its tower.
MODELS: dict[str, tuple[str, bool, dict[str, Any], dict[str, Any]]] = {
    "qwen3-vl-2b": (
        "qwen3_vl",
        True,
        _text(2048, 6144, 28, 16, 8, [24, 20, 20]) | {"head_dim": 128, "vocab_size": 151936},
        _VISION_2B | {"deepstack_visual_indexes": [5, 11, 17]},
    ),
    "qwen2.5-vl-7b": (
        "qwen2_5_vl",
        False,
        _text(3584, 18944, 28, 28, 4, [16, 24, 24]) | {"vocab_size": 152064},
        {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584, "tokens_per_second": 2},
    ),
    "qwen3.5-2b": (
        "qwen3_5",
        True,
        _text(2048, 6144, 24, 8, 2, [11, 11, 10])
        | {"head_dim": 256, "linear_num_value_heads": 16, "vocab_size": 248320},
        _VISION_2B,
    ),
    # Six of its 48 layers, so that full training fits one card.
    "qwen3-vl-30b-a3b": (
        "qwen3_vl_moe",
        False,
        _text(2048, 6144, 6, 32, 4, [24, 20, 20])
        | {"head_dim": 128, "vocab_size": 151936}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 2048}
        | {"deepstack_visual_indexes": [8, 16, 24]},
    ),
}
SMOLVLM = "smolvlm2-256m"
NAMES = {*MODELS, SMOLVLM, *hearing_workloads.MAKERS}
# In the order of Qwen's vocabulary, where they follow 151,643 ordinary tokens, or Qwen3.5's 248,044.
_MARKS = "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start quad_end vision_start"
_MARKS += " vision_end vision_pad image_pad video_pad"
_TEMPLATE = workloads.CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}",
)

_SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: "
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<' + part.type + '>' }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def make_model(root: Path, name: str, toy: bool) -> Path:
    folder = root / (f"{name}-toy" if toy else name)
    if (folder / "tokenizer.json").exists():
        return folder
    if name == SMOLVLM:
        return _make_smolvlm(folder, toy)
    if name in hearing_workloads.MAKERS:
        hearing_workloads.MAKERS[name](folder, toy)
        return folder
    kind, tied, text, vision = copy.deepcopy(MODELS[name])
    if toy:
        text |= {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 4}
        text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
        text |= {"num_experts": 16, "moe_intermediate_size": 16} if "num_experts" in text else {}
        vision |= {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
        vision |= {"deepstack_visual_indexes": [0]} if "deepstack_visual_indexes" in vision else {}
    letters, marks = sorted(ByteLevel.alphabet()), [f"<|{mark}|>" for mark in _MARKS.split()]
    ordinary = 248044 if kind == "qwen3_5" else 151643
    words = [*letters, *(f"unused{number}" for number in range(ordinary - len(letters))), *marks]
    ids = {f"{name}_token_id": words.index(f"<|{name}_pad|>") for name in ("image", "video")}
    ids |= {f"vision_{side}_token_id": words.index(f"<|vision_{side}|>") for side in ("start", "end")}
    tying = {"tie_word_embeddings": tied}
    config = tf.AutoConfig.for_model(kind, text_config=text | tying, vision_config=vision, **ids, **tying)
    workloads.save_random(tf.AutoModelForImageTextToText, config, folder)

    tokenizer = tf.Qwen2Tokenizer(
        vocab={word: id_ for id_, word in enumerate(words)}, merges=[], eos_token="<|im_end|>"
    )
    tokenizer.add_tokens(marks, special_tokens=True)
    if kind == "qwen2_5_vl":
        processor = tf.Qwen2_5_VLProcessor(tf.Qwen2VLImageProcessor(), tokenizer, tf.Qwen2VLVideoProcessor())
    else:
        processor = tf.Qwen3VLProcessor(tf.Qwen2VLImageProcessor(patch_size=16), tokenizer, tf.Qwen3VLVideoProcessor())
    processor.chat_template = _TEMPLATE
    processor.save_pretrained(folder)
    return folder


def _make_smolvlm(folder: Path, toy: bool) -> Path:
    """Its tokenizer has a token for each word of the prompt, and for each digit, as the real one has."""
    text = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 2 if toy else 30}
    text |= {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192}
    vision = {"hidden_size": 24 if toy else 768, "intermediate_size": 24 if toy else 3072, "num_attention_heads": 12}
    vision |= {"num_hidden_layers": 1 if toy else 12, "image_size": 512, "patch_size": 16}
    named = {"end_of_utterance_token": "<end_of_utterance>", "image_token": "<image>"}
    named |= {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
    words = tokenizers.Tokenizer(tokenizers.models.BPE())
    pieces = [tokenizers.pre_tokenizers.Digits(individual_digits=True), ByteLevel(add_prefix_space=False)]
    words.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(pieces)
    words.decoder = tokenizers.decoders.ByteLevel()
    marks = ["<|im_start|>", *named.values()]
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=marks, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    prompt = (
        "User: You are provided the following series of eight frames from a [H:MM:SS] video.\nFrame from\nAssistant"
    )
    words.train_from_iterator([prompt, videos.CLIP_QUESTION], trainer)
    tokenizer = tf.TokenizersBackend(
        tokenizer_object=words, eos_token=marks[1], pad_token=marks[0], extra_special_tokens=named
    )
    config = tf.SmolVLMConfig(
        text_config=tf.LlamaConfig(vocab_size=49280, **text),
        vision_config=vision,
        image_token_id=marks.index("<image>"),
        pad_token_id=0,
        scale_factor=4,
        tie_word_embeddings=False,
    )
    workloads.save_random(tf.AutoModelForImageTextToText, config, folder)
    sizes = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    frames = tf.SmolVLMVideoProcessor(
        **sizes, video_sampling={"fps": 1, "max_frames": 64, "video_size": sizes["max_image_size"]}
    )
    frames.size = sizes["size"]
    processor = tf.SmolVLMProcessor(tf.SmolVLMImageProcessor(**sizes), tokenizer, frames, image_seq_len=64)
    processor.chat_template = _SMOLVLM_TEMPLATE
    processor.save_pretrained(folder)
    return folder
