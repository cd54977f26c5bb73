"""Finds what earlier versions of `selfspec tune` stored.

Their timings are of code that has since been rewritten, so only their choice of exit still counts.
"""

from selfspec.adapter.config import architecture
from selfspec.backends.cpu.packing import is_packed, packed_modules
from selfspec.decoding.backend import Backend
from selfspec.heads.drafting import HeadSet
from selfspec.utils.machine import describe, digest


def older_keys(backend: Backend, heads: HeadSet) -> list[str]:
    """Returns the keys in those files' names, the latest first. They are a stored format, and must never change."""
    parts = backend.parts
    model = parts.model
    weights = (parts.dtype, is_packed(model), str(getattr(model.config, "quantization_config", None)))
    runner = "FusedRunner" if backend.traits.traces else "NativeRunner"
    specs = [(spec.layer, spec.rank, spec.agreement) for spec in heads.specs]
    bits = sorted({part.matrix.bits for part in packed_modules(model)})
    widths = sorted({2 if size <= 16 else 4 for size in bits})
    keys = []
    for mode in (False, "graphs", True):
        placement = (describe(parts.device), str(getattr(model, "hf_device_map", None)), runner, mode)
        shared = digest(architecture(model.config), weights, placement, specs, heads.vocabulary)
        for key in (digest(shared, bits), digest(shared, widths)):
            keys += [digest(key, "low-bit"), key]
        keys.append(shared)
    return keys
