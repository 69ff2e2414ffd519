"""Rules of CUDA, NCCL and the attention kernels that no run on CPUs can show to be broken."""

import gc
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tshard
from tests.cuda.support import BF16, LocalOps, LoneStore, both_ways, collectives, logged, put
from tshard import Partial, Shard, ShardedTensor

pytestmark = pytest.mark.filterwarnings("ignore")
RANKS, RANK = 8, 1


@pytest.fixture
def mesh():
    """The second of eight ranks, in a new job, so that every communicator is new."""
    torch.cuda.set_device(RANK)
    store = LoneStore()
    dist.init_process_group("nccl", store=store, rank=RANK, world_size=RANKS)
    yield tshard.init_device_mesh("cuda", (RANKS,))
    torch.cuda.synchronize()
    dist.destroy_process_group()
    torch.cuda.set_device(0)
    torch.autograd.set_multithreading_enabled(True)


def stack(blocks=4, width=64):
    def block():
        return nn.Sequential(nn.Linear(width, width, False), nn.Linear(width, width, False))

    return nn.Sequential(*(block() for _ in range(blocks))).cuda()


def fsdp(mesh, model, **options):
    options = {"fully_shard": 0, "local_batch": 0, "src_data_rank": None} | options
    return tshard.shard_module(model, mesh, {}, **options)


def rows(width=64):
    return torch.ones(8, width, device="cuda")


def groups_of(ops, kind="c10d::"):
    calls = [call for call in ops.calls if call.name.startswith(kind)]
    boxed = [arg for call in calls for arg in call.args if isinstance(arg, torch.ScriptObject)]
    return {dist.ProcessGroup.unbox(arg) for arg in boxed if "ProcessGroup" in str(arg._type())}


def by_position(mesh, order):
    """14 query heads share 2, so keys and values are passed. Dims nest in this order."""
    shapes = [(1, heads, 32768, 64) for heads in (14, 2, 2)]
    wholes = [torch.empty_permuted(shape, order, dtype=BF16, device="cuda") for shape in shapes]
    parts = [tshard.distribute_tensor(t, mesh, [Shard(2)], src_data_rank=None) for t in wholes]
    return [part.requires_grad_() for part in parts]


def attention_calls(qkv, **options):
    with LocalOps() as ops:
        both_ways(lambda: F.scaled_dot_product_attention(*qkv, enable_gqa=True, **options))()
    return [call for call in ops.calls if "attention" in call.name and call.args[0].is_cuda]


def capture():
    """Torch's default stream for captures stays on the device that first used it."""
    return torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream())


def nesting(tensor):
    return sorted(range(4), key=lambda dim: -tensor.stride(dim))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("back_end", ["EFFICIENT", "CUDNN"])
def test_backward_gets_the_result_in_the_layout_it_assumes(mesh, order, is_masked, back_end):
    mask = torch.ones(1, 1, 1, 32768, dtype=torch.bool, device="cuda")
    options = {"attn_mask": mask} if is_masked else {"is_causal": True}
    with sdpa_kernel(getattr(SDPBackend, f"{back_end}_ATTENTION")):
        calls = attention_calls(by_position(mesh, order), **options)
    backward = [call.args for call in calls if call.name.endswith("backward")]
    assert len(backward) > 1
    for args in backward:
        if back_end == "EFFICIENT":
            assert args[5].transpose(1, 2).is_contiguous()
        else:
            assert nesting(args[4])[1:] == [dim for dim in nesting(args[1]) if dim]


def test_a_mask_that_moves_keeps_its_rows_aligned(mesh):
    qkv = [put(mesh, (2, 8, 100, 64), 1) for _ in "qkv"]
    mask = put(mesh, (1, 1, 100, 100), 2, grad=False)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        forward, backward = attention_calls(qkv, attn_mask=mask)
    assert forward.args[3].stride(2) % 8 == backward.args[4].stride(2) % 8 == 0


def test_chunked_all_gather_prefers_the_kernel_that_torch_does():
    """In a new process, since torch settles its order in its first choice."""
    code = """if True:
        import torch
        from tshard._torch import attention
        q = torch.empty(1, 4, 512, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        ours = attention.choose_backend(attention.AttentionChunk(q, q, q, None, True))
        assert ours.value == torch._fused_sdp_choice(q, q, q, is_causal=True), ours
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def host_reads(function):
    """The ops that read host tensors, unless the host waited for the device."""
    with LocalOps() as ops:
        waits = logged(function, "sync")
    tensors = [(call, [a for a in call.args if torch.is_tensor(a)]) for call in ops.calls]
    reads = [call.name for call, own in tensors if own and all(t.is_cpu for t in own)]
    return [] if waits else [name for name in reads if "copy" in name]


@pytest.mark.parametrize("result", [torch.mean, torch.norm, lambda x: x.sum(0), torch.t])
def test_the_host_reads_no_copy_that_is_on_its_way(mesh, result):
    found = result(put(mesh, (64, 48), 0, grad=False))
    assert not host_reads(lambda: found.to("cpu", non_blocking=True))


def test_a_copy_into_a_host_tensor_with_a_mirror_blocks(mesh):
    source = put(mesh, (64, 48), 0, grad=False)
    target = source.cpu()
    row = target[3]
    with LocalOps() as ops:
        target.copy_(source, non_blocking=True)
    assert len(ops.calls[0].args) == 2 and row.is_cpu


def test_offload_holds_a_few_blocks_however_far_the_host_leads(mesh):
    def peak_in_blocks(model):
        for _ in range(2):
            gc.collect()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()["active_bytes.all.current"]
            model(rows(1024)).sum().backward()
            model.zero_grad()
        return (torch.cuda.memory_stats()["active_bytes.all.peak"] - before) / 2**23

    shallow, deep = (peak_in_blocks(fsdp(mesh, stack(n, 1024), offload=True)) for n in (8, 24))
    assert deep < shallow + 1 < 9


@pytest.mark.parametrize("input_needs_gradient", [False, True])
def test_the_host_waits_for_uploads_before_it_may_overwrite_a_shard(mesh, input_needs_gradient):
    model = fsdp(mesh, stack().requires_grad_(False), offload=True)
    step = both_ways(lambda: model(rows().requires_grad_(input_needs_gradient)))
    for _ in range(3):
        step()
    assert logged(step, "sync", "copy pinned->device")[-1].startswith("sync")


def test_one_thread_starts_the_collectives_of_backward(mesh):
    model = fsdp(mesh, stack(), offload=True)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: print(p.grad.norm().item()))
    loss = model(rows()).sum()
    with LocalOps() as ops:
        loss.backward()
    assert {call.thread for call in ops.calls if "c10d" in call.name} == {threading.get_ident()}
    loss = model(rows()).sum()
    with (
        pytest.raises(RuntimeError, match="thread"),
        torch.autograd.set_multithreading_enabled(True),
    ):
        loss.backward()


def test_backward_through_shards_on_the_host_runs_on_one_thread(mesh):
    x = put(mesh, (8, 64), 1, torch.float32)
    with LocalOps() as ops:
        (x.softmax(1).cpu().softmax(1) * torch.ones(64)).sum().backward()
    assert {call.thread for call in ops.calls if "c10d" in call.name} == {threading.get_ident()}


def test_a_new_thread_uses_the_ranks_device(mesh):
    plan = {"*.0.weight": Shard(0), "*.1.weight": Shard(1)}
    model, x, found = tshard.shard_module(stack(), mesh, plan), rows(), []

    def run():
        found.append(F.dropout(model(x)).full_tensor().device)
        found.append(tshard.zeros(8, device_mesh=mesh, placements=[Shard(0)]).device)

    thread = threading.Thread(target=run)
    assert not logged(lambda: (thread.start(), thread.join()), "nccl_init")
    assert found == [torch.device("cuda", RANK)] * 2


@pytest.mark.parametrize(
    ("shape", "plan", "options"),
    [
        ((8,), {}, {"local_batch": 0}),
        ((8,), {}, {"fully_shard": 0}),
        ((2, 4), {}, {"local_batch": (0, 1), "fully_shard": 1}),
        ((2, 2, 2), {"*.0.weight": "colwise"}, {"local_batch": (0, 1), "fully_shard": 1}),
    ],
)
def test_every_communicator_is_made_in_shard_module(mesh, shape, plan, options):
    model = tshard.shard_module(stack(), tshard.init_device_mesh("cuda", shape), plan, **options)
    x = rows() if "local_batch" in options else tshard.shard_batch(rows(), mesh, run_check=False)

    def step():
        model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    assert not logged(step, "nccl_init")


def test_every_group_has_the_users_options(mesh):
    options = dist.ProcessGroupNCCL.Options()
    options.config.max_ctas = 12
    own = dist.DeviceMesh.from_group(dist.new_group(range(4), pg_options=options), "cuda")
    model = fsdp(own, stack())
    with LocalOps() as ops:
        model(rows()).sum().backward()
    used = [group._get_backend(torch.device("cuda")).options for group in groups_of(ops)]
    assert [each.config.max_ctas for each in used] == [12] * 3
    assert sum(each.is_high_priority_stream for each in used) == 2


def test_one_group_can_carry_all(mesh, monkeypatch):
    monkeypatch.setenv("TSHARD_ONE_GROUP", "1")
    model = fsdp(mesh, stack())
    with LocalOps() as ops:
        model(rows()).sum().backward()
    assert groups_of(ops) == {mesh.get_group()}


def test_activations_do_not_queue_behind_weights(mesh):
    class Attention(nn.Linear):
        def forward(self, x):
            x = super().forward(x).unflatten(2, (8, 64)).transpose(1, 2)
            return F.scaled_dot_product_attention(x, x, x).transpose(1, 2).flatten(2)

    model = nn.Sequential(*(Attention(512, 512) for _ in range(3))).to("cuda", BF16)
    fsdp(mesh, model, local_batch=None)
    for _ in range(3):  # The first calls also compare the ranks.
        with LocalOps() as ops:
            model(put(mesh, (1, 8192, 512), 1))
    weights, activations = groups_of(ops, "c10d::_allgather"), groups_of(ops, "c10d::alltoall")
    assert weights and activations and not weights & activations


@pytest.mark.parametrize("compiles", [False, True])
def test_uneven_shards_are_padded_into_a_reduce_scatter(mesh, compiles):
    def scatter(term):
        return ShardedTensor.from_local(term, mesh, [Partial()]).redistribute(mesh, [Shard(0)])

    scatter = torch.compile(scatter, backend="aot_eager") if compiles else scatter
    term = torch.ones(1020, 4, device="cuda")
    assert collectives(lambda: scatter(term)) == [("reduce_scatter", 128 * 4 * 4)]


def test_a_steady_step_uploads_nothing(mesh):
    model = fsdp(mesh, stack(12), param_dtype=BF16)
    for _ in range(3):
        uploads = logged(both_ways(lambda: model(rows())), "copy pinned->device")
    assert not uploads


def warmed_up(model):
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            model(rows()).sum().backward()
            model.zero_grad()
    return model


def test_a_capture_takes_an_unused_weight(mesh):
    model = stack()
    model[1][0].spare = nn.Parameter(torch.ones(64, 64, device="cuda"))
    warmed_up(fsdp(mesh, model))
    with capture():
        assert not logged(both_ways(lambda: model(rows())), "copy pageable", "sync")


def test_a_capture_refuses_offload(mesh):
    model = warmed_up(fsdp(mesh, stack(), offload=True))
    with pytest.raises(RuntimeError, match="offload"), capture():
        model(rows())
    assert model(rows()).shape == (8, 64)
