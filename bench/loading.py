"""Peak memory per rank while a sharded model gets its values, and while they are saved.

python bench/loading.py [--ranks 2] [--layers 30]

The model has the shape of SmolLM2-135M, in float32. On a CPU, mapped pages of files count too.
"""

import argparse
import sys
import tempfile

import torch
import transformers
from peak_memory import PeakMemory

import tshard


def build(mesh, layers, device="meta", scale=1):
    config = transformers.LlamaConfig(
        hidden_size=576 // scale,
        intermediate_size=1536 // scale,
        vocab_size=49152 // scale,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    with torch.device(device):
        model = transformers.LlamaForCausalLM(config)
    return tshard.shard_module(model, mesh, model.tp_plan, src_data_rank=None)


def measure(mesh, folder, layers, scale=1):
    peaks = {}

    def run(name, function, device="meta", prepare=lambda model: None):
        memory = PeakMemory(mesh.device_type)
        model = build(mesh, layers, device, scale)
        prepare(model)
        function(model)
        peaks[name] = memory.bytes()
        return sum(p.to_local().nbytes for p in model.parameters()), model.num_parameters() * 4

    def export(model):
        tshard.save_safetensors(f"{folder}/hub", model, max_file_bytes=64 << 20)

    initialise = tshard.init_parameters
    held, whole = run("init_parameters", initialise)
    run("save_safetensors, 64 MiB files", export, prepare=initialise)
    run("load_safetensors", lambda model: tshard.load_safetensors(f"{folder}/hub", model))
    run("save_checkpoint", lambda model: tshard.save_checkpoint(folder, model), prepare=initialise)
    run("load_checkpoint", lambda model: tshard.load_checkpoint(folder, model))
    run("built whole, then sharded", lambda model: None, device=mesh.device_type)
    return {"the model": whole, "a rank's shards": held} | peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--layers", type=int, default=30)
    options = parser.parse_args()

    def work(mesh):
        measure(mesh, folder, 1, scale=16)  # Imports and caches are not the model's memory.
        return measure(mesh, folder, options.layers)

    with tempfile.TemporaryDirectory() as folder:
        by_rank = tshard.simulate(work, options.ranks)
    peaks = {name: max(each[name] for each in by_rank) for name in by_rank[0]}
    for name, size in peaks.items():
        print(f"{name:32}{size / 2**20:7.0f} MiB{size / peaks['the model']:7.0%}")
    loads = ("init_parameters", "load_safetensors", "load_checkpoint")
    return int(max(peaks[name] for name in loads) >= peaks["the model"])


if __name__ == "__main__":
    sys.exit(main())
