"""Tiny released models with random weights, saved with their processors as transformers stores the real ones."""

import re
import shutil
from functools import partial

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from support import tiny
from support.runs import exhaustive


def chatml(image, video, opening="", audio=""):
    """A template that takes text or typed parts."""
    return (
        opening + "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content %}{% if part.type == 'image' %}{{ " + repr(image) + " }}"
        "{% elif part.type == 'video' %}{{ " + repr(video) + " }}"
        "{% elif part.type == 'audio' %}{{ " + repr(audio) + " }}{% else %}{{ part.text }}{% endif %}{% endfor %}"
        "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


QWEN = chatml(*(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")))
INTERNVL = chatml("<IMG_CONTEXT>\n", "<video>\n")
# Like the released one, it drops videos, and writes no space before an image.
SMOLVLM = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{{ {'text': part.text, 'image': '<image>'}.get(part.type, '') }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
OLD_NAMES = {
    "qwen2_vl": {"model.visual.": "visual.", "model.language_model.": "model."},
    "internvl": {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head.", "model.": ""},
}
SIDES = {"image": "vision", "video": "vision", "audio": "audio"}
TEXT = tiny.SIZES | {"num_hidden_layers": 3}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def words(specials, **named):
    raw = Tokenizer.from_str(tiny.tokenizer(specials=specials).backend_tokenizer.to_str())
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=raw, eos_token=specials[1], pad_token=specials[1], extra_special_tokens=named
    )


def qwen(name):
    marks = [f"<|{mark}|>" for mark in ("im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")]
    tokenizer, is_new = words(marks), name.startswith("qwen3")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2] if is_new else [2, 1, 1]}
    text = TEXT | {"vocab_size": len(tokenizer) + 5, "rope_parameters": rope} | (EXPERTS if "moe" in name else {})
    vision = {"depth": 3, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1}
    if name == "qwen2_vl":
        vision |= {"embed_dim": 24, "hidden_size": tiny.HIDDEN, "mlp_ratio": 2}
    else:
        vision |= {"hidden_size": 24, "out_hidden_size": tiny.HIDDEN, "intermediate_size": 40}
    if name == "qwen2_5_vl":  # Its windows do not divide the frames.
        vision |= {"window_size": 24, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    if is_new:
        text, vision = text | {"head_dim": 16}, vision | {"num_position_embeddings": 25}
    if name.startswith("qwen3_vl"):
        vision["deepstack_visual_indexes"] = [0, 1]
    if name.startswith("qwen3_5"):
        rope |= {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
        text |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
        text |= {"rms_norm_eps": 1e-2}  # Else one token's nearly empty state can make most of a gradient.
        text |= {"mtp_num_hidden_layers": 1, "linear_key_head_dim": 64, "linear_value_head_dim": 8}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        text |= {"shared_expert_intermediate_size": 20} if "moe" in name else {}
    ids = {"vision_start_token_id": 2, "vision_end_token_id": 3, "image_token_id": 4, "video_token_id": 5}
    tied = {"tie_word_embeddings": name in ("qwen2_vl", "qwen3_vl", "qwen3_5")}
    config = tf.AutoConfig.for_model(name, text_config=text | tied, vision_config=vision, **ids, **tied)

    def pixels(most):
        return {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": most}}

    # With the defaults of these classes, Qwen3's images and videos are normalised differently.
    videos = tf.Qwen3VLVideoProcessor(**pixels(6 * 48 * 64)) if is_new else tf.Qwen2VLVideoProcessor(**pixels(1000))
    processor = {"qwen2_vl": tf.Qwen2VLProcessor, "qwen2_5_vl": tf.Qwen2_5_VLProcessor}.get(name, tf.Qwen3VLProcessor)
    return config, processor(tf.Qwen2VLImageProcessor(**pixels(2000)), tokenizer, videos, chat_template=QWEN)


def glm(name):
    marks = [f"<|{mark}|>" for mark in ("im_start", "im_end", "image", "video")]
    marks += [f"<|{side}_of_{kind}|>" for kind in ("image", "video") for side in ("begin", "end")]
    tokenizer, parts = words(marks), "glm4v_moe" if "moe" in name else "glm4v"
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    text = TEXT | {"vocab_size": len(tokenizer), "rope_parameters": rope, "pad_token_id": None}
    if "moe" in name:
        text |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 16}
        rope["partial_rotary_factor"] = 0.5
    vision = {"depth": 2, "num_heads": 2, "patch_size": 4, "image_size": 20, "initializer_range": 0.1}
    vision |= {"hidden_size": 24, "out_hidden_size": tiny.HIDDEN, "intermediate_size": 40}
    kinds = ("image", "video", "image_start", "image_end", "video_start", "video_end")
    config = tf.AutoConfig.for_model(
        name,
        text_config=text | {"model_type": f"{parts}_text"},
        vision_config=vision | {"model_type": f"{parts}_vision"},
        tie_word_embeddings=False,
        **{f"{kind}_token_id": number for number, kind in enumerate(kinds, 2)},
    )
    prefix = "Glm46V" if name == "glm46v" else "Glm4v"
    images, videos = (
        getattr(tf, f"{prefix}{kind}Processor")(patch_size=4, size={"shortest_edge": 512, "longest_edge": most})
        for kind, most in [("Image", 4000), ("Video", 6 * 48 * 64)]
    )
    template = chatml(*(f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video")))
    return config, getattr(tf, f"{prefix}Processor")(images, tokenizer, videos, chat_template=template)


def omni(name):
    named = {f"{kind}_token": f"<|{kind.upper()}|>" for kind in ("image", "video", "audio")}
    named |= {f"{kind}_{side}_token": f"<|{kind}_{side}|>" for kind in ("vision", "audio") for side in ("bos", "eos")}
    tokenizer, is_new = words(["<|im_start|>", "<|im_end|>", *named.values()], **named), name == "qwen3_omni_moe"
    like, pictures = qwen("qwen3_vl_moe" if is_new else "qwen2_5_vl")
    text, vision = (
        {key: value for key, value in part.to_dict().items() if key != "model_type"}
        for part in (like.text_config, like.vision_config)
    )
    # Its encoder takes 16 windows at a time, so that the longest sound here has several parts.
    audio = {
        "d_model": 16,
        "encoder_layers": 2,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 24,
        "num_mel_bins": 16,
    }
    audio |= {"output_dim": tiny.HIDDEN, "initializer_range": 0.2}
    audio |= {"n_window": 50, "n_window_infer": 200, "downsample_hidden_size": 4} if is_new else {"n_window": 10}
    kinds = ("image", "video", "audio", "vision_start", "vision_end", "audio_start", "audio_end")
    thinker = {f"{kind}_token_id": number for number, kind in enumerate(kinds, 2)}
    thinker |= {
        "text_config": text | {"vocab_size": len(tokenizer) + 5},
        "vision_config": vision,
        "audio_config": audio,
    }
    thinker |= {"position_id_per_seconds": 13 if is_new else 25, "tie_word_embeddings": False}
    marked = {kind: f"<|{side}_bos|><|{kind.upper()}|><|{side}_eos|>" for kind, side in SIDES.items()}
    videos = tf.Qwen2VLVideoProcessor(patch_size=4, size={"shortest_edge": 256, "longest_edge": 1000})
    processor = (tf.Qwen3OmniMoeProcessor if is_new else tf.Qwen2_5OmniProcessor)(
        pictures.image_processor, videos, tf.WhisperFeatureExtractor(16, chunk_length=80), tokenizer, chatml(**marked)
    )
    return tf.AutoConfig.for_model(name, thinker_config=thinker), processor


def gemma(name):
    """The small one has sound, per-layer embeddings and shared keys. The others have two-way frames."""
    has_experts = name == "gemma4_moe"
    named = {f"{kind}_token": f"<|{kind}|>" for kind in ("image", "audio", "boi", "eoi", "boa", "eoa")}
    tokenizer = words(["<|im_start|>", "<|im_end|>", *named.values(), "<|video|>"], **named)
    text = TEXT | {"vocab_size": len(tokenizer), "vocab_size_per_layer_input": len(tokenizer), "pad_token_id": 3}
    text |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 24}
    text |= {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
    text |= {"initializer_range": 0.1, "rms_norm_eps": 1e-2}  # Else its many narrow norms magnify bf16's rounding.
    vision = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 12, "patch_size": 2}
    vision |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "position_embedding_size": 128,
        "pooling_kernel_size": 2,
    }
    vision |= {"standardize": has_experts, "use_clipped_linears": not has_experts, "initializer_range": 0.1}
    audio = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 20}
    audio |= {"subsampling_conv_channels": [16, 4], "attention_chunk_size": 1, "attention_context_left": 3}
    if has_experts:
        text |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
        text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
    elif name == "gemma4":
        text |= {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    ids = {f"{kind}_token_id": number for number, kind in enumerate(("image", "audio", "boi", "eoi", "boa"), 2)}
    audio = None if has_experts else audio | {"initializer_range": 0.2}
    prefix, extractor = "Gemma4", tf.Gemma4AudioFeatureExtractor(16)
    if name == "gemma4_unified":
        prefix, extractor = "Gemma4Unified", tf.Gemma4UnifiedAudioFeatureExtractor()
        vision = {
            "patch_size": 2,
            "pooling_kernel_size": 2,
            "mm_embed_dim": 24,
            "output_proj_dims": 24,
            "mm_posemb_size": 64,
        }
        audio = {"initializer_range": 0.05}
    config = tf.AutoConfig.for_model(
        name.removesuffix("_moe"), text_config=text, vision_config=vision, audio_config=audio, video_token_id=8, **ids
    )
    pixels = {"patch_size": 2, "pooling_kernel_size": 2}
    images = getattr(tf, f"{prefix}ImageProcessor")(**pixels, max_soft_tokens=140)
    videos = getattr(tf, f"{prefix}VideoProcessor")(**pixels, num_frames=4)
    template = chatml("<|image|>", "<|video|>", audio="<|audio|>")
    return config, getattr(tf, f"{prefix}Processor")(extractor, images, tokenizer, videos, template)


def minicpm(name):
    named = {
        f"{kind}_{side}_token": f"<{kind}_{side}>"
        for kind in ("image", "slice", "image_id")
        for side in ("start", "end")
    }
    named |= {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tokenizer = words(["<|im_start|>", "<|im_end|>", *named.values()], **named)
    text = qwen("qwen3_5")[0].text_config.to_dict() | {"vocab_size": len(tokenizer), "mtp_num_hidden_layers": 0}
    vision = tiny.VISION | {"intermediate_size": 40, "patch_size": 2, "image_size": 12}
    ids = {"image_token_id": 8, "video_token_id": 9, "insert_layer_id": 1}
    if name == "minicpmv4_7":
        ids |= {"image_start_id": 2, "image_end_id": 3, "slice_start_id": 4, "slice_end_id": 5}
        ids["newline_id"] = tokenizer.encode("\n")[0]
    pixels = {"patch_size": 2, "scale_resolution": 24, "max_slice_nums": 4}
    images, videos = tf.MiniCPMV4_6ImageProcessor(**pixels), tf.MiniCPMV4_6VideoProcessor(**pixels, max_num_frames=6)
    template = chatml("<|image_pad|>", "<|video_pad|>")
    processor = getattr(tf, f"MiniCPMV{name[-3:]}Processor")(images, videos, tokenizer, template)
    return tf.AutoConfig.for_model(name, text_config=text, vision_config=vision, **ids), processor


def internvl():
    named = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    named["video_token"] = "<video>"
    tokenizer, size = words(["<|im_start|>", "<|im_end|>", *named.values()], **named), {"height": 32, "width": 32}
    vision = tiny.VISION | {"image_size": [32, 32], "patch_size": [8, 8], "intermediate_size": 40}
    embeddings = len(tokenizer)
    tokenizer.add_tokens(["<spare>"])  # As in InternVL3, the tokenizer has more tokens than the LLM has embeddings.
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    config = tf.InternVLConfig(
        vision_config=vision | {"initializer_range": 0.1},
        text_config=tf.Qwen2Config(vocab_size=embeddings, rope_parameters=rope, **TEXT),
        image_token_id=4,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    images, videos = tf.GotOcr2ImageProcessor(size=size, max_patches=6), tf.InternVLVideoProcessor(size=size)
    return config, tf.InternVLProcessor(images, tokenizer, videos, image_seq_length=4, chat_template=INTERNVL)


def smolvlm():
    named = {"end_of_utterance_token": "<end_of_utterance>", "image_token": "<image>"}
    named |= {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
    tokenizer, edge = words(["<|im_start|>", *named.values()], **named), {"longest_edge": 32}
    config = tf.SmolVLMConfig(
        vision_config=tiny.VISION | {"image_size": 32, "intermediate_size": 40, "initializer_range": 0.1},
        text_config=tf.LlamaConfig(vocab_size=len(tokenizer), **TEXT),
        image_token_id=2,
        pad_token_id=1,
        scale_factor=2,
    )
    images = tf.SmolVLMImageProcessor(size={"longest_edge": 96}, max_image_size=edge)
    sampling = {"fps": 1, "max_frames": 6, "video_size": edge}
    videos = tf.SmolVLMVideoProcessor(max_image_size=edge, video_sampling=sampling)
    return config, tf.SmolVLMProcessor(images, tokenizer, videos, image_seq_len=4, chat_template=SMOLVLM)


FIXTURES = {
    **{
        name: partial(qwen, name)
        for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    },
    **{name: partial(glm, name) for name in ("glm4v", "glm4v_moe", "glm46v")},
    **{name: partial(omni, name) for name in ("qwen2_5_omni", "qwen3_omni_moe")},
    **{name: partial(gemma, name) for name in ("gemma4", "gemma4_moe", "gemma4_unified")},
    **{name: partial(minicpm, name) for name in ("minicpmv4_6", "minicpmv4_7") if name in tf.CONFIG_MAPPING},
    "internvl": internvl,
    "smolvlm": smolvlm,
}
"""For each family and each of its variants: a function that returns a tiny config and its processor."""
FAMILIES = list(FIXTURES)
ONE_OF_EACH = [
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5_moe",
    "glm4v",
    "qwen3_omni_moe",
    "gemma4",
    "minicpmv4_6",
    "internvl",
    "smolvlm",
]
"""A family from each file. The others run on ranks in the long test sets."""
HEARING = ["qwen2_5_omni", "qwen3_omni_moe", "gemma4", "gemma4_unified"]


def make_released(name, folder, change=lambda config: None, seed=None):
    """`change` gets the config of the part that trains."""
    torch.manual_seed(seed or sum(name.encode()))
    whole, processor = FIXTURES[name]()
    change(config := getattr(whole, "thinker_config", whole))
    model = tiny.shaken(tf.AutoModelForImageTextToText.from_config(config))
    for key, weight in model.state_dict().items():
        # If linear attention forgets at once or has narrow keys, its norm divides by products that can be near zero.
        # Rounding the weights to bf16 then doubles transformers' own gradient.
        if key.endswith("A_log"):
            weight -= 5
        if name.startswith("gemma") and key.endswith(("q_norm.weight", "k_norm.weight")):
            weight *= 0.5  # Its scores have no other scale. With weights of 1, rounding alone moves later steps by 3%.
        if key.endswith(("layer_scalar", "std_scale", "std_bias")):
            weight.uniform_(0.7, 1.2)
        if key.endswith("embed_vision.pos_embedding") or ("vit_merger" in key and weight.ndim > 1):
            weight.normal_(0, 0.1)
        # Much smaller than the text's, a medium's tokens would have gradients that bf16's rounding moves by a fifth.
        if key.endswith("embedding_projection.weight"):
            weight.normal_(0, 0.2)
        if key.endswith(("put_min", "put_max")):
            weight.fill_(2 if "max" in key else -2)
    model.generation_config = tf.GenerationConfig(do_sample=True, temperature=0.7, top_k=20, repetition_penalty=1.05)
    model.save_pretrained(folder)
    whole.save_pretrained(folder)
    processor.save_pretrained(folder)
    if name == "qwen2_5_omni":
        torch.save({"a voice": torch.randn(4)}, folder / "spk_dict.pt")
    save_file(as_released(name, model), folder / "model.safetensors", {"format": "pt"})
    return folder


def as_released(name, model):
    """Return the tensors with the names and the layout of the family's released files."""
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if name == "qwen3_vl_moe":
        tensors = {key: tensor.mT if ".experts." in key else tensor for key, tensor in tensors.items()}
    if name.startswith("qwen3_5"):
        tensors["mtp.fc.weight"] = torch.randn(tiny.HIDDEN, 2 * tiny.HIDDEN)
        tensors["mtp.layers.0.mlp.experts.0.up_proj.weight"] = torch.randn(8, tiny.HIDDEN)
    if "omni" in name:
        tensors = dict(pair for key, tensor in tensors.items() for pair in as_in_omni(key, tensor))
        tensors |= {"talker.model.norm.weight": torch.randn(8), "code2wav.decoder.0.weight": torch.randn(2, 3)}
    for new, old in OLD_NAMES.get(name.replace("2_5", "2"), {}).items():
        tensors = {re.sub(f"^{re.escape(new)}", old, key): tensor for key, tensor in tensors.items()}
    return {key: tensor.contiguous() for key, tensor in tensors.items()}


def as_in_omni(name, tensor):
    """Their files have the thinker's parts side by side, and each expert by itself."""
    name = "thinker." + re.sub(r"^model\.(?=visual|audio_tower)|language_model\.", "", name)
    if ".experts." not in name:
        return [(name, tensor)]
    experts, _, fused = name.rpartition(".")
    kinds = fused.split("_")[:-1]
    return [
        (f"{experts}.{number}.{kind}_proj.weight", part.clone())
        for number, expert in enumerate(tensor)
        for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True)
    ]


def stock_class(folder):
    """Return the class that loads the part of a model that trains."""
    thinker = getattr(tf.AutoConfig.from_pretrained(folder), "thinker_config", None)
    return tf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(thinker)] if thinker else tf.AutoModelForImageTextToText


def in_bf16(original, folder):
    """Return a copy of a model that has its weights in bf16, as releases do."""
    file = shutil.copytree(original, folder) / "model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    return folder


def some(*quick, among=FAMILIES):
    """Return all the families as cases. Those that are not `quick` are exhaustive ones."""
    return [*quick, *exhaustive(*(name for name in among if name not in quick))]
