"""What ms-swift needs to run some families at all, or with the kernels that it has for others."""

from functools import wraps
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch.nn.attention.varlen import varlen_attn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import generic
from transformers.video_utils import load_video


def prepare(model_type: str, modeling: Any) -> None:
    if model_type == "gemma4":
        prepare_gemma()
    if model_type == "qwen3_5" and torch.cuda.is_available():
        prepare_qwen3_5()
    if model_type == "qwen2_5_omni":
        keep_omnis_answer_logits()
    if model_type.startswith("qwen") and torch.cuda.is_available():
        attend_in_one_call(modeling)
        fuse(model_type, modeling)


def fetch_with_decord(processor: Any, videos: Any, sample_indices_fn: Any = None) -> Any:
    """Stand in for transformers' `fetch_videos`, which takes only torchcodec. Its PyAV reader hangs after a fork."""
    if isinstance(videos, list):
        return list(zip(*(fetch_with_decord(processor, video, sample_indices_fn) for video in videos), strict=True))
    return load_video(videos, backend="decord", sample_indices_fn=sample_indices_fn)


def prepare_gemma() -> None:
    """Let ms-swift take Gemma 4's videos. It expects their features in one tensor, and transformers gives a tuple."""
    features_of = transformers.Gemma4Model.get_video_features

    def joined(*given: Any, **options: Any) -> Any:
        output = features_of(*given, **options)
        output.pooler_output = torch.cat(list(output.pooler_output))
        return output

    transformers.Gemma4Model.get_video_features = joined
    if not find_spec("torchcodec"):
        transformers.BaseVideoProcessor.fetch_videos = fetch_with_decord


def prepare_qwen3_5() -> None:
    """Give ms-swift fla-core's convolution and gated norm. Without packing, it takes only the delta rule from there."""
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    def convolve(mixed: torch.Tensor, weight: torch.Tensor, bias: Any, activation: str, **_: Any) -> torch.Tensor:
        return causal_conv1d(mixed.mT, weight, bias, activation=activation)[0].mT

    def normalise(norm: Any, outputs: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        return rms_norm_gated(outputs, gate, norm.weight, None, eps=norm.variance_epsilon)

    modeling.causal_conv1d_fn = convolve
    modeling.Qwen3_5RMSNormGated.forward = normalise


def keep_omnis_answer_logits() -> None:
    """Give the thinker the `logits_to_keep` that other models have. With all logits it runs out of memory."""
    forward = transformers.Qwen2_5OmniThinkerForConditionalGeneration.forward

    @wraps(forward)
    def keeping(thinker: Any, *given: Any, logits_to_keep: torch.Tensor, **options: Any) -> Any:
        with thinker.lm_head.register_forward_pre_hook(lambda _, states: states[0][:, logits_to_keep]):
            return forward(thinker, *given, **options)

    transformers.Qwen2_5OmniThinkerForConditionalGeneration.forward = keeping


def attend_in_one_call(modeling: Any) -> None:
    """Give a Qwen model's encoders torch's copy of FlashAttention. Else each frame or window has a call of its own."""

    def is_encoder(config: Any) -> bool:
        return "Vision" in type(config).__name__ or "Audio" in type(config).__name__

    def attend(module: Any, *given: Any, **options: Any) -> tuple[torch.Tensor, None]:
        if module.is_causal:
            return sdpa_attention_forward(module, *given, **options)
        parts = [part[0].transpose(0, 1) for part in given]
        sizes = [options[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
        return varlen_attn(*parts, *sizes, scale=options["scaling"]), None

    modeling.is_flash_attention_requested = is_encoder
    generic.is_flash_attention_requested = is_encoder
    transformers.AttentionInterface.register("sdpa", attend)


def fuse(model_type: str, modeling: Any) -> None:
    """Add the kernels that Liger has, and does not apply to this Qwen model."""
    from liger_kernel.transformers import LigerRMSNorm, LigerSwiGLUMLP, rope

    modeling.apply_rotary_pos_emb_vision = rope.liger_rotary_pos_emb_vision
    if model_type == "qwen3_vl":
        modeling.Qwen3VLTextMLP.forward = LigerSwiGLUMLP.forward
    if model_type == "qwen2_5_omni":
        modeling.Qwen2_5OmniRMSNorm = LigerRMSNorm
        modeling.Qwen2MLP.forward = LigerSwiGLUMLP.forward
        modeling.Qwen2_5OmniMLP.forward = LigerSwiGLUMLP.forward
        modeling.apply_rotary_pos_emb = rope.liger_rotary_pos_emb
