"""The accelerators that a run can be planned for, with their makers' figures for one chip."""

import dataclasses
import re

GB, GIB = 10**9, 2**30
USABLE_MEMORY_FRACTIONS = {"tpu": 0.9, "gpu": 0.75}
"""A TPU's runtime keeps some memory for itself, and JAX takes three quarters of a GPU's by default."""


@dataclasses.dataclass(frozen=True)
class Chip:
    platform: str
    kind: str
    """A pattern for what JAX reports as its `device_kind`."""
    memory: int
    flops: float
    """Peak, in dense bfloat16."""
    memory_bandwidth: float
    link_bandwidth: float
    """Bytes per second that one chip can send to the others."""
    cores: int = 1
    """The number in a v4 or v5p slice's name counts cores, two to a chip."""
    compute_capability: float = 0
    """0 unless it is an NVIDIA GPU."""

    @property
    def usable_memory(self) -> int:
        """The bytes that JAX may allocate."""
        return int(self.memory * USABLE_MEMORY_FRACTIONS[self.platform])


CHIPS = {
    "v4": Chip("tpu", "TPU v4$", 32 * GIB, 275e12, 1200 * GB, 270 * GB, cores=2),
    "v5e": Chip("tpu", "TPU v5( lite|e)$", 16 * GB, 197e12, 819 * GB, 180 * GB),
    "v5p": Chip("tpu", "TPU v5p?$", 95 * GB, 459e12, 2765 * GB, 540 * GB, cores=2),
    "v6e": Chip("tpu", "TPU v6( lite|e)$", 32 * GB, 918e12, 1640 * GB, 360 * GB),
    "a100-40gb": Chip("gpu", "A100.*40GB", 40 * GB, 312e12, 1555 * GB, 300 * GB, compute_capability=8),
    "a100": Chip("gpu", "A100", 80 * GB, 312e12, 2039 * GB, 300 * GB, compute_capability=8),
    "h100": Chip("gpu", "H100.*HBM3", 80 * GB, 989e12, 3350 * GB, 450 * GB, compute_capability=9),
}
MAX_DEVICES = 512


@dataclasses.dataclass(frozen=True)
class Target:
    chip: Chip | None
    """None for this machine's CPU."""
    devices: int


def parse_target(name: str) -> Target:
    normalised = name.strip().lower().replace("v5litepod", "v5e").replace("-80gb", "")
    if normalised == "cpu":
        return Target(None, 1)
    match = re.fullmatch(rf"({'|'.join(CHIPS)})(?:[-x:]([1-9]\d*))?", normalised)
    if not match:
        raise ValueError(
            f"target {name!r} is not cpu, nor one of {', '.join(CHIPS)} with a count, as in v5p-128"
        )
    chip = CHIPS[match[1]]
    device_count, remainder = divmod(int(match[2] or chip.cores), chip.cores)
    if remainder or device_count > MAX_DEVICES:
        raise ValueError(f"target {name!r} must be a whole number of chips, at most {MAX_DEVICES}")
    return Target(chip, device_count)


def get_chip(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if re.search(chip.kind, device_kind)), None)
