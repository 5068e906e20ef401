"""The connector and the LLM: everything that DeepSpeed shards. The tower is not part of it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from vidllm.compat import patched
from vidllm.compat.torch import to_device
from vidllm.compat.transformers import (
    attention_implementation,
    generating,
    set_attention_implementation,
    use_torch_delta_rules,
)
from vidllm.model.activations.checkpointing import apply_activation_checkpointing
from vidllm.model.activations.policy import ActivationPolicy
from vidllm.model.connectors.base import Connector
from vidllm.model.connectors.chunked import ChunkedConnector
from vidllm.model.fast_path import FastPath
from vidllm.model.fused_layers import fuse_layers
from vidllm.model.llm import decoder_layers, linear_attention_layers
from vidllm.model.ops.attention import PACKED
from vidllm.model.ops.experts import fuse_experts
from vidllm.model.ops.fused_linear_attention import kernels_for_training
from vidllm.model.ops.kv_cache import AnswerCache, KVCache
from vidllm.model.ops.linear_attention import pack_linear_attention
from vidllm.model.ops.losses import (
    Score,
    capped,
    chunked_log_probs,
    in_tiles,
    router_losses,
    token_log_probs,
    token_scores,
)
from vidllm.model.ops.sequence_parallel import HeadExchange
from vidllm.model.replayed_decoder import ReplayedDecoder
from vidllm.model.traits import AddExtras
from vidllm.types import AttentionLayout, MicroBatch, SequenceGroup

Features = Sequence[torch.Tensor]
"""The tower's output for each visual input of a micro-batch: [frames, patches, vision_dim]."""
ChoosePolicy = Callable[[MicroBatch, Features], ActivationPolicy]


class ModelOutput(NamedTuple):
    """What an objective computes its loss from."""

    log_probs: torch.Tensor  # [label tokens], in fp32; or what the objective's own `Score` gives
    router_losses: torch.Tensor | None = None  # [conversations]; only in training, and with train.router_aux_loss


class Embeddings(NamedTuple):
    """What the LLM takes for a micro-batch."""

    inputs: torch.Tensor  # [tokens, llm_dim]
    extras: Sequence[torch.Tensor]  # [visual tokens, llm_dim] for each of `LlmTraits.extra_inputs`
    per_layer: torch.Tensor | None = (
        None  # [tokens, layers, width], for an LLM whose layers have embeddings of their own
    )


class VideoLLM(nn.Module):
    """A connector and an LLM, which together turn a micro-batch and its features into log-probabilities or answers.

    Under ZeRO-3 every method is collective. Each enters the same sharded modules equally often for any micro-batch.
    """

    def __init__(
        self,
        chunked: ChunkedConnector,
        llm: PreTrainedModel,
        fast_path: FastPath,
        add_extras: AddExtras | None = None,
        sequence_group: SequenceGroup | None = None,
    ) -> None:
        super().__init__()
        self._add_extras = add_extras
        self.chunked = chunked
        self.llm = llm
        self.fast_path = fast_path
        self.sequence_group = sequence_group
        """The ranks that have the other parts of a micro-batch that is split."""
        self.replay: ReplayedDecoder | None = None
        """Takes the decoder's place for small micro-batches in training, if it is set."""
        self._layers = decoder_layers(llm)
        self._llm_arguments = set(inspect.signature(llm.forward).parameters)
        self._text_config = llm.config.get_text_config()
        self._logit_cap = getattr(self._text_config, "final_logit_softcapping", None)
        self._has_per_layer = bool(getattr(self._text_config, "hidden_size_per_layer_input", None))
        # transformers' SDPA leaves out the cap on attention scores.
        has_capped_scores = getattr(self._text_config, "attn_logit_softcapping", None)
        self._unpacked_attention = "eager" if has_capped_scores else attention_implementation(llm)
        set_attention_implementation(llm, PACKED if fast_path.own_attention else self._unpacked_attention)
        if fast_path.packing:
            pack_linear_attention(self._layers)
        else:
            use_torch_delta_rules(llm)
        if fast_path.fused_kernels:
            fuse_layers(llm, fast_path.packing)
            chunked.connector.use_fused_kernels()
        if fast_path.fused_experts:
            fuse_experts(self._layers, compiles=fast_path.fused_kernels)

    @property
    def connector(self) -> Connector:
        """The connector itself, without its chunking."""
        return self.chunked.connector

    @property
    def device(self) -> torch.device:
        """Where the model computes. Its weights may be offloaded elsewhere."""
        return self.chunked.dummy_features.device

    def fuse_linear_attention(self) -> None:
        """Let linear attention take fla-core's kernels, where they apply. Their tuning pays only in a training run."""
        text = self.llm.config.get_text_config()
        if self.device.type == "cuda" and self.fast_path.packing and linear_attention_layers(text):
            kernels = kernels_for_training(text.hidden_act, self.chunked.dummy_features.dtype)
            pack_linear_attention(self._layers, kernels)

    def leaves(self) -> list[nn.Module]:
        """Return the modules that ZeRO-3 should fetch in one piece."""
        return [self.chunked, *self._layers]

    def forward(
        self,
        batch: MicroBatch,
        features: Features,
        choose_policy: ChoosePolicy | None = None,
        cache: KVCache | None = None,
        score: Score | None = None,
    ) -> ModelOutput:
        """Return the log-probability of each label token. Each rank with a part of a micro-batch gets the whole's.

        `choose_policy` is asked how to save activation memory, after the connector has run. By default all is kept.
        `score` takes the place of the log-probability.
        """
        embeds = self.embed(batch, features)
        if self.replay and self.training and torch.is_grad_enabled() and self.replay.takes(batch):
            return ModelOutput(self._tiled_head(batch, cache, score)(self.replay(batch, embeds.inputs, embeds.extras)))
        exchange = self._exchange(batch)
        run = partial(self._run_llm, batch, embeds, self._policy(batch, features, choose_policy), exchange, cache)
        balance = None
        if self.fast_path.router_loss and self.training:
            logits, outputs = run(output_router_logits=True)
            log_probs = self._of_logits(batch, score, logits)
            balance = self._router_losses(batch, outputs, exchange)
        elif self.fast_path.tiling:
            # For this pass the head returns log-probabilities in place of logits. Its tiles are then inside its one
            # call, so their number makes no collective call and may differ between ranks.
            log_probs = run(self._tiled_head(batch, cache, score))[0]
        else:
            log_probs = self._of_logits(batch, score, run()[0])
        return ModelOutput(exchange.all_labels(log_probs, sum(batch.label_counts)) if exchange else log_probs, balance)

    def logits(
        self,
        batch: MicroBatch,
        features: Features,
        choose_policy: ChoosePolicy | None = None,
        cache: KVCache | AnswerCache | None = None,
    ) -> torch.Tensor:
        """Return [label tokens, vocabulary]. The sequences go into the cache, and continue those of its parent."""
        embeds = self.embed(batch, features)
        exchange = self._exchange(batch)
        logits = self._run_llm(batch, embeds, self._policy(batch, features, choose_policy), exchange, cache)[0]
        return exchange.all_labels(logits, sum(batch.label_counts)) if exchange else logits

    def head_inputs(self, batch: MicroBatch, features: Features, choose_policy: ChoosePolicy) -> torch.Tensor:
        """Return a row for each label token, of which `head` makes its logits."""
        if not self.fast_path.tiling:  # Such an LLM may change what its head gives.
            return self.logits(batch, features, choose_policy)
        embeds = self.embed(batch, features)
        exchange = self._exchange(batch)
        policy = self._policy(batch, features, choose_policy)
        states = self._run_llm(batch, embeds, policy, exchange, None, lambda hidden: hidden)[0]
        return exchange.all_labels(states, sum(batch.label_counts)) if exchange else states

    def head(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the logits for some of the rows that `head_inputs` gave."""
        return capped(self.llm.get_output_embeddings()(inputs), self._logit_cap) if self.fast_path.tiling else inputs

    def next_logits(self, ids: torch.Tensor, positions: torch.Tensor, cache: AnswerCache) -> torch.Tensor:
        """Return [answers, vocabulary], after one more token of each answer. It copies nothing from the host."""
        options = {"position_ids": positions[..., None, :]} if "position_ids" in self._llm_arguments else {}
        if self._has_per_layer:
            options["per_layer_inputs"] = self._per_layer_inputs(ids)[None]
        return self.llm(
            inputs_embeds=self.llm.get_input_embeddings()(ids[None]),
            use_cache=False,
            attention_layout=AttentionLayout((1,) * len(ids)),
            kv_cache=cache,
            **options,
        ).logits[0]

    def embed(self, batch: MicroBatch, features: Features) -> Embeddings:
        """Return the text's embeddings, with the connector's tokens at their positions."""
        anchor = self.chunked.dummy_features.new_zeros((), requires_grad=torch.is_grad_enabled())
        tokens = self.chunked(anchor, features, batch)
        # Unused tokens, such as the newline after any frame but the last, go to a spare position past the end.
        ids = to_device(np.append(batch.input_ids, 0), self.device)
        embeds = self.llm.get_input_embeddings()(ids)
        tokens, *extras = tokens.split(embeds.shape[1], dim=1) if tokens.shape[1] > embeds.shape[1] else [tokens]
        positions = to_device(batch.visual_positions % len(embeds), self.device)
        per_layer = None
        if self._has_per_layer:  # There a medium's tokens count as padding.
            per_layer = self._per_layer_inputs(ids.index_fill(0, positions, self._text_config.pad_token_id)[:-1])
        return Embeddings(embeds.index_copy(0, positions, tokens)[:-1], extras, per_layer)

    def _per_layer_inputs(self, ids: torch.Tensor) -> torch.Tensor:
        return self.llm.get_decoder().get_per_layer_inputs(ids, None)

    @contextmanager
    def padded(self, batch: MicroBatch, features: Features) -> Iterator[dict[str, torch.Tensor]]:
        """Yield the prompts as transformers' `generate` takes them, which may be called inside the block."""
        lengths = list(batch.attention.lengths)
        inputs, extras, _ = self.embed(batch, features)
        prompts = inputs.split(lengths)
        padded = np.arange(len(inputs)) + np.repeat(np.cumsum(max(lengths) - np.array(lengths)), lengths)
        mask = _pad_left([prompt.new_ones(len(prompt), dtype=torch.long) for prompt in prompts])
        options = {"inputs_embeds": _pad_left(prompts), "attention_mask": mask}
        if "position_ids" in self._llm_arguments:
            positions = to_device(batch.position_ids, self.device).movedim(-1, 0).split(lengths)
            options["position_ids"] = _pad_left(positions).movedim((0, 1), (-2, -1))  # [..., prompts, tokens]
        with (
            generating(self.llm, self._unpacked_attention),
            self._adding(extras, padded[batch.visual_positions]),
        ):
            yield options

    def _policy(self, batch: MicroBatch, features: Features, choose_policy: ChoosePolicy | None) -> ActivationPolicy:
        policy = choose_policy(batch, features) if choose_policy else ActivationPolicy()
        if self.replay and self.training and policy != ActivationPolicy():  # The run needs the graphs' memory.
            self.replay = None
            return self._policy(batch, features, choose_policy)
        return policy

    def _tiled_head(
        self, batch: MicroBatch, cache: KVCache | None, score: Score | None
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return what maps hidden states to the targets' log-probabilities. Scoring from a cache compiles nothing."""
        tile_tokens = self.fast_path.loss_tile_tokens
        assert tile_tokens
        head = self.llm.get_output_embeddings().forward
        target_ids = to_device(batch.target_ids, self.device)
        if not score:
            compiled = self.fast_path.fused_kernels and not cache
            options: dict[str, Any] = {"tile_tokens": tile_tokens, "compiled": compiled, "cap": self._logit_cap}
            return partial(chunked_log_probs, head, target_ids=target_ids, **options)

        def one_tile(states: torch.Tensor, targets: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
            return token_scores(score, capped(head(states), self._logit_cap), targets, indices)

        return lambda hidden: in_tiles(one_tile, tile_tokens, hidden, target_ids, self._label_indices(batch))

    def _of_logits(self, batch: MicroBatch, score: Score | None, logits: torch.Tensor) -> torch.Tensor:
        target_ids = to_device(batch.target_ids, self.device)
        if score:
            return token_scores(score, logits, target_ids, self._label_indices(batch))
        return token_log_probs(logits, target_ids)

    def _label_indices(self, batch: MicroBatch) -> torch.Tensor:
        """Return which of the whole's label tokens this rank predicts. Its padding stands for the first."""
        indices = np.append(batch.split.own_labels, 0) if batch.split else np.arange(len(batch.target_ids))
        return to_device(indices, self.device)

    def _run_llm(
        self,
        batch: MicroBatch,
        embeds: Embeddings,
        policy: ActivationPolicy,
        exchange: HeadExchange | None,
        cache: KVCache | AnswerCache | None,
        head: Callable[[torch.Tensor], torch.Tensor] | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, Any]:
        """Return the logits at `batch.logit_positions`, or what `head` gives there, and all of the LLM's outputs."""
        places = self._places(batch)
        lengths = self._row_lengths(batch)
        rows, columns = np.divmod(places[batch.logit_positions], max(lengths))
        kept, among_kept = np.unique(columns, return_inverse=True)
        positions = to_device(kept, self.device)

        def select(at_kept: torch.Tensor) -> torch.Tensor:
            if len(lengths) == 1:
                return at_kept[0]
            return at_kept[to_device(rows, self.device), to_device(among_kept, self.device)]

        options |= {"inputs_embeds": _as_rows(embeds.inputs, lengths), "use_cache": False}
        if "position_ids" in self._llm_arguments:
            position_ids = _as_rows(to_device(batch.position_ids, self.device).movedim(-1, 0), lengths)
            options["position_ids"] = position_ids.movedim((0, 1), (-2, -1))  # [..., rows, tokens]
        if embeds.per_layer is not None:
            options["per_layer_inputs"] = _as_rows(embeds.per_layer, lengths)
        if self.fast_path.own_attention:
            options["attention_layout"] = batch.attention
        if policy.head_groups > 1:
            options["head_groups"] = policy.head_groups
        if exchange:
            options["head_exchange"] = exchange
        if cache:
            options["kv_cache"] = cache
        used_positions = positions if self.fast_path.tiling else None
        skips_queries = self.fast_path.tiling and self.fast_path.own_attention and not exchange
        with (
            _attending_for(kept, self._layers[-1]) if skips_queries else nullcontext(),
            apply_activation_checkpointing(self._layers, policy, self.device, used_positions),
            self._adding(embeds.extras, places[batch.visual_positions]),
            self._with_head(lambda hidden: head(select(hidden))) if head else nullcontext(),
        ):
            if "logits_to_keep" in self._llm_arguments:
                outputs = self.llm(**options, logits_to_keep=positions)
                return outputs.logits if head else select(outputs.logits), outputs
            outputs = self.llm(**options)
            return select(outputs.logits[:, positions]), outputs

    @contextmanager
    def _with_head(self, head: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        """Let the LLM return what this gives in place of its logits, uncapped."""
        with (
            patched(self.llm.get_output_embeddings(), "forward", head),
            patched(self._text_config, "final_logit_softcapping", None) if self._logit_cap else nullcontext(),
        ):
            yield

    def _exchange(self, batch: MicroBatch) -> HeadExchange | None:
        ranks = self.sequence_group
        return HeadExchange(ranks, batch.split, self.device) if ranks and batch.split else None

    def _router_losses(self, batch: MicroBatch, outputs: Any, exchange: HeadExchange | None) -> torch.Tensor:
        logits = torch.stack([layer.flatten(0, -2) for layer in outputs.router_logits], 1).float()
        logits = exchange.all_tokens(logits) if exchange else logits[to_device(self._places(batch), self.device)]
        tokens = (np.r_[prefix, indices].astype(int) for prefix, indices in batch.attention.conversations())
        return router_losses(self.llm, (logits[to_device(indices, self.device)] for indices in tokens))

    def _row_lengths(self, batch: MicroBatch) -> tuple[int, ...]:
        """Return the lengths of the LLM's rows: one if sequences are packed, and else one for each."""
        return (len(batch.input_ids),) if self.fast_path.own_attention else batch.attention.lengths

    def _places(self, batch: MicroBatch) -> np.ndarray:
        """Return where each token is among all those of the padded rows."""
        lengths = self._row_lengths(batch)
        return np.concatenate([row * max(lengths) + np.arange(length) for row, length in enumerate(lengths)])

    def _adding(self, extras: Sequence[torch.Tensor], positions: np.ndarray) -> AbstractContextManager[None]:
        if not self._add_extras:
            return nullcontext()
        return self._add_extras(self._layers, extras, to_device(positions, self.device))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout and FP8 off for the block."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def _attending_for(positions: np.ndarray, layer: nn.Module) -> AbstractContextManager[None]:
    """Tell a layer's attention that nothing reads its other outputs."""
    return patched(layer, "forward", partial(layer.forward, read_positions=positions))


def _pad_left(sequences: Sequence[torch.Tensor]) -> torch.Tensor:
    return pad_sequence(list(sequences), batch_first=True, padding_side="left")


def _as_rows(tokens: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    return tokens[None] if len(lengths) == 1 else pad_sequence(list(tokens.split(list(lengths))), batch_first=True)
