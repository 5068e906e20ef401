"""A mixture's experts and their adapters, against transformers' loop over experts and peft's own wrappers."""

import copy
import math

import peft
import torch
import transformers as tf
from peft.tuners.lora import ParamWrapper

from support.linear import relative_errors
from vidllm.config import LoraConfig
from vidllm.model import lora
from vidllm.model.ops.experts import fuse_experts

STACKED = ["experts.gate_up_proj", "experts.down_proj"]


def inject_peft(model, settings, linear, seed):
    """Give a stock model peft's adapters on these linear layers and on any experts, with vidllm's first values."""
    sizes = {"r": settings.rank, "lora_alpha": settings.alpha, "target_modules": linear}
    has_experts = not settings.targets and any(name.endswith(STACKED[0]) for name, _ in model.named_parameters())
    torch.manual_seed(seed)
    plain = peft.inject_adapter_in_model(peft.LoraConfig(**sizes), copy.deepcopy(model) if has_experts else model)
    if has_experts:
        after_linear = torch.get_rng_state()
        peft.inject_adapter_in_model(peft.LoraConfig(**sizes, target_parameters=STACKED), model)
        model.load_state_dict(plain.state_dict(), strict=False)
        torch.set_rng_state(after_linear)
        for outer in (module for name, module in model.named_modules() if name.endswith(".experts")):
            for wrapper in (outer.base_layer, outer):
                assert isinstance(wrapper, ParamWrapper)
                torch.nn.init.kaiming_uniform_(wrapper.lora_A["default"].weight, a=math.sqrt(5))


def mixture(experts=6, chosen=2, hidden=32, inner=16, activation="silu"):
    sizes = {"hidden_size": hidden, "moe_intermediate_size": inner, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = tf.Qwen3MoeConfig(
        vocab_size=8,
        num_hidden_layers=1,
        num_experts=experts,
        num_experts_per_tok=chosen,
        initializer_range=0.2,
        hidden_act=activation,
        **sizes,
    )
    return tf.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def experts_errors(device, dtype, tokens, rank=None, fused=True, compiles=False, **sizes):
    """Return the errors of the output, and of the gradients of the inputs and of each weight that trains.

    The first expert and the last get no token.
    """
    torch.manual_seed(0)
    stock = mixture(**sizes).to(dtype).float()
    own = copy.deepcopy(stock)
    if rank:
        lora.add_adapters(own.requires_grad_(False), LoraConfig(rank=rank, alpha=5, targets=["experts"]))
        settings = peft.LoraConfig(r=rank, lora_alpha=5, target_modules=[], target_parameters=STACKED)
        peft.inject_adapter_in_model(settings, stock)
    trained = {lora.stored_name(name): weight for name, weight in own.named_parameters() if ".experts." in name}
    theirs = {lora.stored_name(name): weight for name, weight in stock.named_parameters()}
    pairs = [(weight, theirs[name]) for name, weight in trained.items() if weight.requires_grad]
    assert len(pairs) == (4 if rank else 2)
    for weight, other in pairs:
        weight.data = other.data = (0.2 * torch.randn_like(weight)).to(dtype).float()
    if fused:
        fuse_experts(own.model.layers, compiles)
    config = stock.config
    scores, chosen = torch.rand(tokens, config.num_experts - 2, device=device).topk(config.num_experts_per_tok)
    hidden, weights = torch.randn(2, tokens, config.hidden_size, device=device)

    def with_gradients(model, dtype, leaves):
        experts = model.to(device, dtype).model.layers[0].mlp.experts
        inputs = [tensor.to(dtype).requires_grad_() for tensor in (hidden, scores)]
        output = experts(inputs[0], chosen + 1, inputs[1])
        return [output, *torch.autograd.grad((output * weights).sum(), [*inputs, *leaves])]

    ours, others = zip(*pairs, strict=True)
    return relative_errors(with_gradients(own, dtype, ours), with_gradients(stock, torch.float32, others))
