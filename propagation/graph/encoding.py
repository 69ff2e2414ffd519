"""A graph's strategies as text, so that they can be sent to other ranks and saved."""

from __future__ import annotations

import base64
import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import Any

from tshard.propagation.graph.completion import strategy_of
from tshard.propagation.graph.graph import Graph, Node
from tshard.propagation.placements import Partial, Shard
from tshard.propagation.rule import Choice, Rule
from tshard.propagation.strategies import Strategy

_MOST_BYTES_PER_CHOICE = 100  # Bounds how far a damaged file's strategies may decompress.


def fingerprint(graph: Graph) -> str:
    """Equal for two graphs if the strategies of one suit the other."""
    digest = hashlib.sha256()
    for node in graph.nodes:
        operands = [(graph.position[value.node], value.index) for value in node.operands]
        digest.update(f"{node} {node.operation.signature} {operands}".encode())
    return digest.hexdigest()[:16]


def encode(graph: Graph, strategies: Mapping[Node, Strategy]) -> str:
    rows = [
        [_label(node.operation.rule, c) for c in strategies[node].choices] for node in graph.nodes
    ]
    return base64.b64encode(zlib.compress(json.dumps(rows).encode(), 9)).decode()


def decode(graph: Graph, text: str) -> dict[Node, Strategy]:
    """Choices are made anew from the rules, so no text can give a strategy that is wrong."""
    limit = _MOST_BYTES_PER_CHOICE * graph.mesh.ndim * len(graph.nodes)
    strategies = {}
    try:
        rows = json.loads(zlib.decompressobj().decompress(base64.b64decode(text), limit))
        for node, row in zip(graph.nodes, rows, strict=True):
            choices = tuple(_choice(node.operation.rule, label) for label in row)
            strategy = strategy_of(node.operation, choices)
            if strategy is None:
                raise ValueError(f"{node} cannot run as {row}")
            strategies[node] = strategy
    except (ValueError, TypeError, LookupError, StopIteration, zlib.error) as error:
        raise ValueError(f"the plan's saved strategies are damaged ({error})") from None
    return strategies


def _label(rule: Rule, choice: Choice) -> list[object]:
    placements = (*choice.inputs, *choice.outputs)
    for places, shard in zip(rule.places, placements, strict=True):
        if isinstance(shard, Shard) and choice.factor:
            place = places[choice.factor]
            return [choice.factor, shard.groups // place.outer, shard.unit // place.inner]
    for index, linear in enumerate(rule.linear):
        partial = choice.outputs[0]
        if isinstance(partial, Partial) and rule.pass_through(linear, partial) == choice:
            return [index, partial.reduce_op, partial.p]
    return []


def _choice(rule: Rule, label: list[Any]) -> Choice:
    if not label:
        return rule.replicate()
    if label[0] in rule.factors:
        return rule.shard(*label)
    linear = rule.linear[label[0]]
    if label[1] not in linear.reduce_ops:
        raise ValueError(f"{rule} does not pass on {label[1]}")
    return rule.pass_through(linear, Partial(*label[1:]))
