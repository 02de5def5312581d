"""Memory, traffic and arithmetic of a program, per device."""

import math
import re
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.stages import Compiled
from jaxtyping import PyTree

_COLLECTIVE = re.compile(
    r"= (.+?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-\w+)(?:-start)?\((.*)"
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    shapes: list[tuple[int, ...]]
    """The shapes of its results on one device."""
    sent: float
    """Bytes that each device sends, if the devices form a ring."""


def list_collectives(compiled: Compiled, device_count: int) -> list[Collective]:
    """List each collective once, so one inside a loop represents one iteration."""
    collectives = []
    for results, kind, attributes in _COLLECTIVE.findall(compiled.as_text() or ""):
        arrays = [
            (int(bits or 8) // 8, tuple(map(int, re.findall(r"\d+", sizes))))
            for bits, sizes in _ARRAY.findall(results)
        ]
        group_match = re.search(r"replica_groups=\{\{([\d,]+)\}", attributes)
        group_size = group_match[1].count(",") + 1 if group_match else device_count
        pass_count = {"all-reduce": 2, "reduce-scatter": group_size}.get(kind, 1)
        size = sum(itemsize * math.prod(shape) for itemsize, shape in arrays)
        collectives.append(
            Collective(
                kind, [shape for _, shape in arrays], pass_count * size * (group_size - 1) / group_size
            )
        )
    return collectives


def count_resident_bytes(shapes: PyTree) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(shapes)
    )


def count_temporary_bytes(compiled: Compiled) -> int:
    """Return the bytes that a call allocates in addition to its arguments."""
    memory = compiled.memory_analysis()
    assert memory is not None
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def count_matmul_flops(jaxpr: Jaxpr) -> float:
    """Return the FLOPs of the matrix products in `jaxpr`.

    A while loop counts once, a scan counts `length` times, and a conditional counts as its largest branch.
    XLA's cost analysis counts every loop once, including those over layers and tiles.
    """
    flops = 0.0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            operand, result = (variable.aval.shape for variable in (equation.invars[0], equation.outvars[0]))  # type: ignore[attr-defined]
            flops += 2 * math.prod(result) * math.prod(operand[axis] for axis in contracted)
        repeat_count = equation.params["length"] if equation.primitive.name == "scan" else 1
        inner_flops = [count_matmul_flops(inner) for inner in jaxprs_in_params(equation.params)]
        flops += max(inner_flops) if equation.primitive.name == "cond" else repeat_count * sum(inner_flops)
    return flops
