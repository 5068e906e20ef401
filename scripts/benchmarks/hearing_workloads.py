"""Gemma 4 and Qwen2.5-Omni with random weights, in their real shapes and formats."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers as tf
import workloads
from tokenizers.pre_tokenizers import ByteLevel

GEMMA = "gemma4-e2b"
OMNI = "qwen2.5-omni-3b"


def _tokenizer(size: int, marks: list[str], **named: str) -> Any:
    """Each letter is a token, and the marks are the last."""
    letters = sorted(ByteLevel.alphabet())
    words = ["<pad>", *letters, *(f"unused{number}" for number in range(size - len(letters) - len(marks) - 1)), *marks]
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({word: id_ for id_, word in enumerate(words)}, []))
    raw.pre_tokenizer = ByteLevel(add_prefix_space=False)
    raw.decoder = tokenizers.decoders.ByteLevel()
    raw.add_special_tokens(marks)
    ends = {"bos_token": marks[0], "eos_token": marks[1], "pad_token": "<pad>"}
    return tf.TokenizersBackend(tokenizer_object=raw, extra_special_tokens=named, **ends)


def _template(opening: str, closing: str, parts: dict[str, str]) -> str:
    return (
        "{% for m in messages %}" + opening + "{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text if part.type == 'text' else " + repr(parts) + "[part.type] }}"
        "{% endfor %}{% endif %}" + closing + "\n{% endfor %}"
        "{% if add_generation_prompt %}" + opening + "assistant\n{% endif %}"
    )


def make_gemma(folder: Path, toy: bool) -> None:
    """The sizes that are not given are transformers' defaults."""
    named = {f"{kind}_token": f"<|{kind}|>" for kind in ("image", "audio")}
    named |= {"boi_token": "<|image>", "eoi_token": "<image|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer = _tokenizer(262144, ["<bos>", "<turn|>", "<|turn>", "<|video|>", *named.values()], **named)
    text = {"hidden_size": 1536, "intermediate_size": 6144, "num_attention_heads": 8, "num_key_value_heads": 1}
    text |= {"num_hidden_layers": 35, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    vision: dict[str, Any] = {"use_clipped_linears": True}
    audio: dict[str, Any] = {}
    if toy:
        text |= {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
        text |= {"num_hidden_layers": 10, "num_kv_shared_layers": 5, "hidden_size_per_layer_input": 4}
        vision |= {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
        vision |= {"num_attention_heads": 1, "num_key_value_heads": 1}
        audio = {"num_hidden_layers": 1, "hidden_size": 16}
    layers = (["sliding_attention"] * 4 + ["full_attention"]) * (text["num_hidden_layers"] // 5)
    marks = named | {"video_token": "<|video|>"}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items() if name != "eoa_token"}
    config = tf.Gemma4Config(
        text_config=text | {"layer_types": layers, "final_logit_softcapping": 30.0},
        vision_config=vision,
        audio_config=audio,
        **ids,
    )
    workloads.save_random(tf.AutoModelForImageTextToText, config, folder)
    template = _template("<|turn>", "<turn|>", {kind: f"<|{kind}|>" for kind in ("image", "video", "audio")})
    pictures = tf.Gemma4ImageProcessor(), tokenizer, tf.Gemma4VideoProcessor()
    tf.Gemma4Processor(tf.Gemma4AudioFeatureExtractor(), *pictures, template).save_pretrained(folder)


def make_omni(folder: Path, toy: bool) -> None:
    """It has no talker, which neither trainer loads."""
    named = {f"{kind}_token": f"<|{kind.upper()}|>" for kind in ("image", "video", "audio")}
    named |= {f"{kind}_{side}_token": f"<|{kind}_{side}|>" for kind in ("vision", "audio") for side in ("bos", "eos")}
    tokenizer = _tokenizer(151936, ["<|im_start|>", "<|im_end|>", *named.values()], **named)
    text: dict[str, Any] = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 2, "vocab_size": 151936}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420}
    audio = {"encoder_layers": 32, "d_model": 1280}
    if toy:
        text |= {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
        text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
        vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        audio = {"encoder_layers": 1, "d_model": 20, "encoder_ffn_dim": 16}
    thinker = {
        name.replace("bos", "start").replace("eos", "end") + "_id": tokenizer.convert_tokens_to_ids(mark)
        for name, mark in named.items()
    }
    thinker["text_config"] = text
    thinker["vision_config"] = vision | {"out_hidden_size": text["hidden_size"]}
    thinker["audio_config"] = audio | {"output_dim": text["hidden_size"]}
    config = tf.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    workloads.save_random(tf.AutoModelForMultimodalLM, config, folder)
    torch.save({}, folder / "spk_dict.pt")
    sides = {"image": "vision", "video": "vision", "audio": "audio"}
    parts = {kind: f"<|{side}_bos|><|{kind.upper()}|><|{side}_eos|>" for kind, side in sides.items()}
    extractor = tf.WhisperFeatureExtractor(128, chunk_length=300)
    pictures = tf.Qwen2VLImageProcessor(), tf.Qwen2VLVideoProcessor()
    template = _template("<|im_start|>", "<|im_end|>", parts)
    tf.Qwen2_5OmniProcessor(*pictures, extractor, tokenizer, template).save_pretrained(folder)


MAKERS = {GEMMA: make_gemma, OMNI: make_omni}
