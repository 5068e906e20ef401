"""Embeddings for the tokens of `model.add_tokens`."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

ROWS = "lora_token_rows"
"""The name of the parameter that holds the new tokens' rows beside frozen embeddings. It counts as an adapter."""


@torch.no_grad()
def make_room(llm: PreTrainedModel, ids: range) -> None:
    """Give these tokens the mean embedding of the ones before them. As means, they never have the top logit."""
    if ids.stop > llm.get_input_embeddings().num_embeddings:
        llm.resize_token_embeddings(ids.stop, mean_resizing=False)
    for module in (llm.get_input_embeddings(), llm.get_output_embeddings()):
        for parameter in module.parameters():
            parameter[ids.start : ids.stop] = parameter[: ids.start].mean(0)


def add_trainable_rows(llm: PreTrainedModel, ids: range) -> None:
    """Let the embedding and the head take these tokens' rows from small parameters, whose values are yet to be loaded.

    peft's own way copies the whole embedding in each call. These are stored as its trainable tokens are.
    """
    embedding, head = llm.get_input_embeddings(), llm.get_output_embeddings()
    for module, forward in [(embedding, _embed), (head, _score)]:
        rows = nn.Parameter(
            torch.zeros(len(ids), embedding.embedding_dim, dtype=module.weight.dtype, device=module.weight.device)
        )
        is_tied = module is head and head.weight is embedding.weight
        module.register_parameter(ROWS, getattr(embedding, ROWS) if is_tied else rows)
        module.forward = partial(forward, module.forward, module, ids)


def first_rows(llm: PreTrainedModel, ids: range) -> dict[str, torch.Tensor]:
    """Return the values that the trainable rows start with, from an unsharded LLM that has none."""
    ends = llm.get_input_embeddings(), llm.get_output_embeddings()
    rows = slice(ids.start, ids.stop)
    return {f"{name}.{ROWS}": own.weight[rows].detach().clone() for name, own in llm.named_modules() if own in ends}


def _embed(forward: Callable[..., torch.Tensor], module: nn.Module, ids: range, tokens: torch.Tensor) -> torch.Tensor:
    index = (tokens - ids.start).clamp(0, len(ids) - 1)
    new = F.embedding(index, getattr(module, ROWS)) * getattr(module, "embed_scale", 1)
    return torch.where((index + ids.start == tokens)[..., None], new, forward(tokens))


def _score(forward: Callable[..., torch.Tensor], module: nn.Linear, ids: range, hidden: torch.Tensor) -> torch.Tensor:
    new = hidden @ getattr(module, ROWS).T + (0 if module.bias is None else module.bias[ids.start : ids.stop])
    return forward(hidden).slice_scatter(new, -1, ids.start, ids.stop)
