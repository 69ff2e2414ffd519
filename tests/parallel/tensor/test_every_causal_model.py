"""Each causal model of transformers that has a `tp_plan`, whichever way its blocks then run."""

import copy

import pytest
import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tshard
from tests.oracle import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.distributed(2, timeout=120)]
SMALL = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "intermediate_size_mlp"], 32),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_hidden_layers", "num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["n_group", "topk_group", "bos_token_id", "eos_token_id"], 1),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 64),
    "mamba_d_ssm": 32,
    "mamba_n_heads": 4,
    "mamba_d_head": 8,
    "mamba_d_state": 4,
    "num_attention_heads": 4,
    "head_dim": 8,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}
PER_LAYER = "layer_types", "mlp_layer_types", "no_rope_layers"
MOST_PARAMETERS = 20e6


def has_plan(kind):
    return bool(getattr(hf.CONFIG_MAPPING[kind], "base_model_tp_plan", None))


def small_model(kind):
    """None if the sizes above do not make a small model that runs in one process."""
    try:
        config = hf.AutoConfig.for_model(kind)
        own = config.to_dict()
        changes = {name: size for name, size in SMALL.items() if name in own}
        changes |= {name: own[name][-2:] for name in PER_LAYER if own.get(name)}
        config = hf.AutoConfig.for_model(kind, **changes)
        with torch.device("meta"):
            if hf.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
                return None
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        calls(copy.deepcopy(model))
    except Exception:
        return None
    return model


def calls(model):
    """They differ in length, cache, mode and options, and the last follows a change."""
    torch.manual_seed(0)
    found, text = [], torch.randint(3, 60, (2, 9))
    for length in (6, 6, 9):
        output = model.train()(text[:, :length], labels=text[:, :length], use_cache=False)
        output.loss.backward()
        found.append(output.logits.detach())
    found += [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    with torch.no_grad():
        padding = (torch.arange(9) >= torch.tensor([[0], [2]])).long()
        found.append(model.eval()(text, attention_mask=padding).logits[:, 2:])
        cache = model(text[:, :5], use_cache=True).past_key_values
        for start, end in [(5, 6), (6, 7), (7, 9)]:
            found.append(model(text[:, start:end], past_key_values=cache, use_cache=True).logits)
        found += model(text, output_hidden_states=True).hidden_states
        linear = next(each for each in model.base_model.modules() if type(each) is torch.nn.Linear)
        linear.register_forward_hook(lambda _, args, output: output / output.abs().amax())
        return [*found, model(text).logits]


@pytest.mark.parametrize("kind", [*filter(has_plan, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)])
def test_it_gives_one_devices_answer(mesh, kind):
    plain = small_model(kind)
    if plain is None:
        pytest.skip("it does not run in one process at these sizes")
    model = copy.deepcopy(plain)
    tshard.shard_module(model, mesh, model.tp_plan)
    assert_same(calls(model), calls(plain), rtol=2e-3, atol=2e-4)
