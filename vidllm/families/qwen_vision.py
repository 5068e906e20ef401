"""The tower and the connector that all of Qwen's families have."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel, vision_utils

from vidllm.compat import patched
from vidllm.compat.torch import to_device
from vidllm.compat.transformers import set_attention_implementation, vision_rotary_function
from vidllm.families.pretrained import PretrainedTower
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.model.ops.frame_attention import FRAME_ATTENTION, frame_attention
from vidllm.types import FrameGroup, VisualTokenLayout
from vidllm.vision.fused import fused_qwen_block, has_kernels
from vidllm.vision.tower import Preprocessing


class QwenTower(PretrainedTower):
    """Qwen's vision model without its mergers. A feature is the four patches of one token, side by side."""

    visual: PreTrainedModel
    takes_any_size = True

    def __init__(self, model: PreTrainedModel, preprocessing: Preprocessing, dims: ConnectorDims) -> None:
        super().__init__("visual", model, preprocessing, dims)
        config = model.config
        self._is_compiled = False
        self.blocks = list(model.blocks)
        self.frames_per_feature = config.temporal_patch_size
        self._hidden = model.patch_embed.embed_dim
        self._merged = config.spatial_merge_size**2
        # Qwen2.5-VL undoes its windows' order after the merger, so the stand-in must give one row for each token.
        model.merger = _SideBySide(self._merged)
        for index in range(len(getattr(model, "deepstack_merger_list", ()))):
            model.deepstack_merger_list[index] = _SideBySide(self._merged)
        model.patch_embed.forward = partial(_embed_patches, model.patch_embed.proj)
        set_attention_implementation(model, FRAME_ATTENTION)
        self._geometry = lru_cache(maxsize=32)(self.geometry)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Map [frames, 3, height, width] to [frames / 2, tokens, width], with DeepStack's features after the last."""
        patch = self.visual.config.patch_size
        merge = self.visual.config.spatial_merge_size
        pairs = len(pixels) // self.frames_per_feature
        rows, columns = (size // patch for size in pixels.shape[2:])
        cut = pixels.view(pairs, -1, 3, rows // merge, merge, patch, columns // merge, merge, patch)
        patches = cut.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(pairs * rows * columns, -1)
        geometry = self._geometry(pairs, rows, columns, pixels.device)
        with self._kernels(pixels.device) as stack:
            if "interp_indices" in geometry:
                geometry = geometry | stack.enter_context(self._positions_of_one_pair(geometry))
            output = self.visual(patches, **geometry)
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], -1).unflatten(0, (pairs, -1))

    def geometry(self, pairs: int, rows: int, columns: int, device: torch.device) -> dict[str, Any]:
        """Return the vision model's arguments for a chunk. Its own way to find them makes the host wait for the GPU."""
        return _geometry(self.visual, pairs, rows, columns, device)

    def compile_kernels(self) -> None:
        """Fuse the blocks if they are frozen. Otherwise compile the rotary embedding, once for all sizes."""
        self._is_compiled = True

    @contextmanager
    def _positions_of_one_pair(self, geometry: dict[str, Any]) -> Iterator[dict[str, torch.Tensor]]:
        """Add the position embeddings with the patches' own. Yield the arguments with which the model then adds zeros.

        It would interpolate the same ones again for each pair of frames.
        """
        indices = geometry["interp_indices"]
        weights = geometry["interp_weights"]
        positions = (self.visual.pos_embed(indices) * weights[..., None]).sum(1)
        embed = self.visual.patch_embed.forward

        def with_positions(pixels: torch.Tensor) -> torch.Tensor:
            embedded = embed(pixels)
            return (embedded.unflatten(0, (-1, len(positions))) + positions.to(embedded.dtype)).flatten(0, 1)

        with patched(self.visual.patch_embed, "forward", with_positions):
            yield {"interp_indices": indices[:1], "interp_weights": torch.zeros_like(weights[:1])}

    def _kernels(self, device: torch.device) -> ExitStack:
        stack = ExitStack()
        if self._is_compiled and has_kernels(device) and self._is_frozen:
            for block in self.blocks:
                stack.enter_context(patched(block, "forward", partial(fused_qwen_block, block, frame_attention)))
        elif self._is_compiled:
            stack.enter_context(vision_rotary_function(self.visual, _compiled))
        return stack

    @property
    def _is_frozen(self) -> bool:
        has_adapters = any(isinstance(module, BaseTunerLayer) for module in self.blocks[0].modules())
        return not has_adapters and not any(weight.requires_grad for weight in self.parameters())

    def hidden_elements(self) -> float:
        return self.patches * self._merged * self._hidden / self.frames_per_feature

    def frame_flops(self, height: int, width: int) -> float:
        config = self.visual.config
        layers = len(self.blocks)
        patches = height * width / config.patch_size**2
        full = len(getattr(config, "fullatt_block_indexes", self.blocks))
        window = min((getattr(config, "window_size", 0) / config.patch_size) ** 2, patches)
        attention = 4 * self._hidden * (full * patches + (layers - full) * window)
        return patches * (2 * self.block_weights + attention) / self.frames_per_feature


class _SideBySide(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return patches.reshape(-1, self.count * patches.shape[-1])


def _embed_patches(convolution: nn.Conv3d, patches: torch.Tensor) -> torch.Tensor:
    """Embed patches by a matrix product. As a Conv3d the same is very slow in bf16."""
    embedded = patches @ convolution.weight.flatten(1).T
    return embedded if convolution.bias is None else embedded + convolution.bias


def _geometry(model: PreTrainedModel, pairs: int, rows: int, columns: int, device: torch.device) -> dict[str, Any]:
    config = model.config
    grid = torch.tensor([[pairs, rows, columns]])
    merge = config.spatial_merge_size
    tensors = {"position_ids": vision_utils.get_vision_position_ids(grid, merge)}
    tensors["cu_seqlens"] = vision_utils.get_vision_cu_seqlens(grid)
    others = {"max_seqlen": rows * columns}
    if hasattr(model, "pos_embed"):
        one_pair = torch.tensor([[1, rows, columns]])
        tensors["interp_indices"], tensors["interp_weights"] = (
            vision_utils.get_vision_interpolation_indices_and_weights(
                one_pair, model.num_grid_per_side, model.interpolation_mode, model.interpolation_align_corners, merge
            )
        )
    if hasattr(model, "window_size"):
        tensors["window_index"], tensors["cu_window_seqlens"] = vision_utils.get_vision_window_index(
            grid, merge, model.window_size, model.patch_size
        )
        others["max_window_seqlen"] = int(tensors["cu_window_seqlens"].diff().max())
    return {name: to_device(tensor.numpy(), device) for name, tensor in tensors.items()} | others | {"grid_thw": grid}


@cache
def _compiled(function: Any) -> Any:
    return torch.compile(function, dynamic=True)


class Mergers(Connector):
    """Qwen's merger, and DeepStack's if it has any. Their outputs stand side by side."""

    def __init__(
        self,
        merger: nn.Module,
        deepstack: Sequence[nn.Module],
        hidden: int,
        dims: ConnectorDims,
        list_name: str = "deepstack_merger_list",
    ) -> None:
        super().__init__()
        self.layout = VisualTokenLayout(dims.patches)
        self._hidden = hidden
        self.merger = merger
        self.add_module(list_name, nn.ModuleList(deepstack))
        self._mergers = [merger, *deepstack]

    def use_fused_kernels(self) -> None:
        for merger in self._mergers:
            layers = [layer for layer in merger.modules() if not [*layer.children()]]
            if [type(layer) for layer in layers] == [nn.LayerNorm, nn.Linear, nn.GELU, nn.Linear]:
                merger.forward = partial(_with_folded_norm, layers)

    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        mergers = self._mergers
        inputs = (part.reshape(-1, self._hidden) for part in features.chunk(len(mergers), dim=-1))
        tokens = torch.cat([merger(part) for merger, part in zip(mergers, inputs, strict=True)], dim=-1)
        return tokens.unflatten(0, (len(groups), -1))


def _with_folded_norm(layers: Sequence[Any], patches: torch.Tensor) -> torch.Tensor:
    """Run a merger with its norm's weight and bias moved into the linear layer after it.

    They then get their gradients from that layer's, which spares a product over all tokens if the tower is frozen.
    """
    norm, first, activation, last = layers
    [width] = norm.normalized_shape
    normed = nn.functional.layer_norm(patches.view(-1, width), [width], eps=norm.eps).view(-1, first.in_features)
    scale, shift = (part.repeat(first.in_features // width) for part in (norm.weight, norm.bias))
    bias = first.bias + (first.weight * shift).sum(1)
    return last(activation(torch.addmm(bias, normed, (first.weight * scale).T)))
