"""`tshard plan`: print a plan for a transformers model, from its config alone."""

from __future__ import annotations

import argparse
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tshard.planning.defaults import example_inputs
from tshard.planning.making import RANKS_PER_HOST, make_plan
from tshard.planning.solving import TIME_LIMIT
from tshard.propagation.profiles import PRESETS, find_profile
from tshard.propagation.topology import Topology

_LONGEST_DEFAULT_SEQUENCE = 8192
_MOST_CONFIG_BYTES = 64 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, a model's folder, or its config.json")
    add("--mesh", type=_mesh_shape, required=True, help="ranks per axis, outermost first: 8x8")
    add("--memory", type=_bytes, help="the budget of each rank, such as 80GiB (default: none)")
    add("--batch", type=_positive, help="samples per step on all ranks (default: one per host)")
    add("--sequence", type=_positive, help="tokens per sample (default: the model's, up to 8192)")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--master-weights", action="store_true", help="keep and update the weights in float32")
    add("--offload", action="store_true", help="keep weights and optimizer state on the host")
    add("--checkpointing", action="store_true", help="recompute each layer's activations")
    add("--ranks-per-host", type=_positive, default=RANKS_PER_HOST)
    add("--profile", default="h100-nvlink", help=f"{', '.join(PRESETS)}, or a calibration file")
    add("--time-limit", type=float, default=TIME_LIMIT, help="seconds of search")
    add("--output", type=Path, help="also save the plan to this file")


def run(args: argparse.Namespace) -> int:
    try:
        mesh = Topology(args.mesh, find_profile(args.profile), args.ranks_per_host)
        dtype = getattr(torch, args.dtype)
        model = _build(args.model, torch.float32 if args.master_weights else dtype)
        if args.checkpointing:
            model.gradient_checkpointing_enable()
        context = getattr(model.config, "max_position_embeddings", None) or 512
        if args.sequence and 0 < context < args.sequence:
            raise ValueError(f"--sequence {args.sequence} is over the model's limit of {context}")
        length = args.sequence or min(context if context > 0 else 512, _LONGEST_DEFAULT_SEQUENCE)
        hosts = -(-mesh.size // args.ranks_per_host)
        inputs = example_inputs(model, args.batch or hosts, length)
        cast = dtype if args.master_weights else None
        options = {"time_limit": args.time_limit, "param_dtype": cast, "offload": args.offload}
        with _progress_on_stderr():
            plan = make_plan(model, mesh, inputs, None, args.memory, **options)
        print(plan)
        if args.output:
            plan.save(args.output)
    except (ImportError, NotImplementedError, OSError, TypeError, ValueError) as error:
        print(f"tshard plan: {error}", file=sys.stderr)
        return 1
    return 0


@contextmanager
def _progress_on_stderr() -> Iterator[None]:
    """Show what the search logs. Stdout is left to the plan, so that it can be piped."""
    logger, handler = logging.getLogger("tshard"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("tshard: %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


def _build(name: str, dtype: torch.dtype) -> Any:
    """The model on meta, in training mode. No weights are fetched."""
    try:
        import transformers
    except ImportError as error:
        raise ImportError("this needs transformers: pip install transformers") from error
    if Path(name).is_file() and Path(name).stat().st_size > _MOST_CONFIG_BYTES:
        raise ValueError(f"{name} is too large to be a config; give the model's config.json")
    if name.endswith(".json") and not Path(name).is_file():
        raise FileNotFoundError(f"there is no file {name}")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            if kind := getattr(transformers, (config.architectures or ["unnamed"])[0], None):
                model = kind(config)
            elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                model = transformers.AutoModelForCausalLM.from_config(config)
            else:
                model = transformers.AutoModel.from_config(config)
    except Exception as error:  # A bad config can fail in any way.
        raise ValueError(f"cannot build a model from {name}: {error}") from error
    return model.to(dtype).train()


def _positive(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text.strip()):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def _mesh_shape(text: str) -> tuple[int, ...]:
    return tuple(map(_positive, re.split(r"[xX,]", text)))


def _bytes(text: str) -> int:
    """Parse a size. "GB" counts in powers of 1000, and "GiB" in powers of 1024."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 80GiB or 500MB, not {text!r}")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
