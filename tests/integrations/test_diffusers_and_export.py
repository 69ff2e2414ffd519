import copy
from functools import partial

import pytest
import torch
from torch import nn

import tshard
from tests.oracle import assert_same, data
from tshard import Shard

pytestmark = pytest.mark.distributed(2)
LAYOUTS = {
    "tensor parallel": {"plan": {"*.to_[qkv].*": Shard(0), "*.to_out.0.weight": Shard(1)}},
    "fully sharded": {"local_batch": 0, "fully_shard": 0},
    "replicated": {"local_batch": 0},
}


def dit(mesh):
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 2, "sample_size": 4}
    model = diffusers.DiTTransformer2DModel(**sizes, norm_num_groups=2, num_embeds_ada_norm=5)
    return model.to(mesh.device_type).eval()


@torch.no_grad()
def denoise(mesh, model):
    steps = torch.tensor([3], device=mesh.device_type)
    return model(data(mesh, 1, 4, 4, 4).float(), steps, steps).sample


@pytest.mark.parametrize("layout", LAYOUTS)
def test_diffusers_saves_a_sharded_model(mesh, tmp_path, layout):
    plain = dit(mesh)
    model = tshard.shard_module(copy.deepcopy(plain), mesh, **LAYOUTS[layout])
    if layout != "replicated" or mesh.get_rank() == 0:
        model.save_pretrained(tmp_path)
    torch.distributed.barrier()
    loaded = type(plain).from_pretrained(tmp_path).to(mesh.device_type)
    assert_same(denoise(mesh, loaded), denoise(mesh, plain))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("how", ["groups", "sequential"])
def test_a_sharded_model_is_offloaded(mesh, layout, how):
    import accelerate
    from diffusers.hooks import apply_group_offloading

    plain, device = dit(mesh), torch.device(mesh.device_type)
    model = tshard.shard_module(copy.deepcopy(plain), mesh, **LAYOUTS[layout])
    if how == "groups":
        apply_group_offloading(model, device, offload_type="block_level", num_blocks_per_group=1)
    else:
        accelerate.cpu_offload(model, device)
    for _ in range(2):
        assert_same(denoise(mesh, model), denoise(mesh, plain), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("options", [{"plan": {"0.*": Shard(0)}}, LAYOUTS["fully sharded"]])
@pytest.mark.filterwarnings("ignore:.*jit.trace")
def test_export_and_tracing_are_refused_in_words(mesh, options):
    plain = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)).to(mesh.device_type, torch.float64)
    model, x = tshard.shard_module(copy.deepcopy(plain), mesh, **options), data(mesh, 3, 4)
    exports = [torch.export.export, partial(torch.export.export, strict=True)]
    if hasattr(torch.jit, "trace"):  # Until torch 2.16.
        exports.append(torch.jit.trace)
    for export in exports:
        with pytest.raises(NotImplementedError, match="full_state_dict"):
            export(model, (x,))
    assert_same(model(x).detach(), plain(x).detach())
    assert_same(torch.export.export(plain, (x,)).module()(x).detach(), plain(x).detach())
