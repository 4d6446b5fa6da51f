"""States what the published tables do not: who measured each source, with which software, and on which network.

docs/accuracy.md credits the sources, and says how far the choice of these facts limits the check.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import NamedTuple

from autosolve.space.frameworks import DEEPSPEED, DEEPSPEED_ZERO_3, FSDP, MEGATRON, Framework

# FlashAttention-3's paper finds it 1.5 to 2 times as fast on an H100 as the second version, which torch had.
FLASH_2_ON_HOPPER = 1.75
# With a real router, the busiest rank is taken to get as many rows as autosolve plans room for.
REAL_ROUTING_LOAD = 1.25


@dataclass(frozen=True)
class Source:
    """The software behind one name in the tables' `source` column."""

    publisher: str  # the project or paper; all of its rows are left out of a fit together
    framework: Framework
    selective: str = "selective"  # the planner's mode that is nearest to what it calls selective recomputation
    defaults: Mapping[str, str] = field(default_factory=dict)  # for the columns that its table lacks


class Network(NamedTuple):
    name: str  # of its table in fitted.toml
    bandwidth: str  # of a machine


# By source and GPU, the collectives that were timed on another network than that of the GPU's reference machine.
NETWORKS = MappingProxyType(
    {
        ("aws", "A100-SXM-80GB"): Network("efa-p4de", "400Gbit/s"),
        ("aws", "H100-SXM-80GB"): Network("efa-p5", "3200Gbit/s"),
    }
)

_NOTHING = frozenset[str]()
_TOKENS, _ACTIVATIONS = frozenset({"tokens"}), frozenset({"activations"})
# The paper's ZeRO-3 runs are DeepSpeed's, which then gathered each weight by itself and waited for it.
_ZERO_3_OF_2021 = replace(DEEPSPEED_ZERO_3, overlaps=_NOTHING, buckets=False, fuses=True)
# With gradients summed in 16 bits after the last micro-batch.
_MEGATRON_2021 = replace(MEGATRON, overlaps=_NOTHING, reduces_in_half=True, zero_3=_ZERO_3_OF_2021)
_SIMUMAX = Source("SimuMax", replace(MEGATRON, overlaps=_NOTHING))
_VTRAIN = Source("vTrain", replace(DEEPSPEED, fuses=True))  # Megatron-DeepSpeed has Megatron's fused kernels
_TITAN = Source(
    "torchtitan",
    replace(
        FSDP,
        reduces_in_half=False,
        fuses_optimizer=True,
        attention_slowdown=FLASH_2_ON_HOPPER,
        also_recomputes="alternate products",
    ),
    selective="cheap",
    defaults={"zero_stage": "3", "virtual_stages": "1"},
)
_ZOO = Source("Megatron MoE model zoo", MEGATRON, selective="cheap")
_FOLDING = Source("MoE Parallel Folding", MEGATRON)
_BRIDGE = Source("Megatron Bridge", MEGATRON, selective="cheap")

SOURCES = MappingProxyType(
    {
        "vtrain_single": _VTRAIN,
        "vtrain_multi": _VTRAIN,
        "mosaic": Source("MosaicML", replace(FSDP, early_attention=True, whole_blocks=True)),
        "megatron": Source("Narayanan et al.", _MEGATRON_2021),
        "simumax": _SIMUMAX,
        "simumax-b200": _SIMUMAX,
        "simumax-b200-cp": _SIMUMAX,
        "nemo-automodel": Source("NeMo Automodel", replace(FSDP, fuses=True, fuses_optimizer=True)),
        "nemo-long-sequence": Source("NeMo", replace(MEGATRON, overlaps_in_pieces=_ACTIVATIONS)),
        "dgxc-grok1": Source("NeMo", MEGATRON),
        "moe-zoo": _ZOO,
        "moe-zoo-overlap": replace(_ZOO, framework=replace(MEGATRON, overlaps_in_pieces=_TOKENS)),
        "moe-zoo-tflops": replace(_ZOO, framework=replace(MEGATRON, also_recomputes="experts")),
        "folding-folded": _FOLDING,
        "folding-etp": replace(_FOLDING, framework=replace(MEGATRON, splits_experts_by_tp=True)),
        # Its authors report that these runs overlapped poorly.
        "folding-fsdp": replace(
            _FOLDING, framework=replace(FSDP, fuses=True, splits_experts_by_tp=True, overlaps=_NOTHING)
        ),
        **{
            f"megatron-bridge-{name}": _BRIDGE
            for name in ("25.11", "26.02", "26.02.01", "26.04", "26.04.01", "26.06", "notes", "cards")
        },
        "megatron-bridge-notes-overlap": replace(_BRIDGE, framework=replace(MEGATRON, overlaps_in_pieces=_TOKENS)),
        "torchtitan-2024-12": _TITAN,
        "torchtitan-2024-12-interleaved": replace(_TITAN, defaults={"zero_stage": "3"}),
        "torchtitan-2025-06": _TITAN,
        # Its authors flag a known slowdown, so it is priced without any gain from 8 bits.
        "torchtitan-2025-06-rowwise": replace(_TITAN, defaults={**_TITAN.defaults, "fp8_gains": "0"}),
        "torchtitan-trainy-h200": _TITAN,
    }
)
