"""Predicts the seconds that a device is busy with a kernel, without launch cost. See docs/cost-models.md."""

from costmodels.hardware import Device
from costmodels.kernels import Attention, Kernel, Loop, Matmul

_LARGE_TILE = 128 * 256
_QUERY_TILE = 128
_MOST_SPLITS = 8
# Five products against forward's two, at 63% of the peak against 73%, as reported for FlashAttention-2.
_BACKWARD_WORK = 2.5 * 73 / 63


def overlapped(first: float, second: float) -> float:
    """Returns the time of two resources that work at once: the longer, and up to 19% more if they are equally busy."""
    return (first**4 + second**4) ** 0.25


def device_seconds(device: Device, kernel: Kernel) -> float:
    if isinstance(kernel, Loop):
        return kernel.times * sum(device_seconds(device, part) for part in kernel.kernels)
    if isinstance(kernel, Matmul):
        return _matmul(device, kernel)
    if isinstance(kernel, Attention):
        return _attention(device, kernel)
    return overlapped(device.stream_latency, kernel.bytes / (device.memory_bandwidth * device.stream_efficiency))


def _item_bytes(dtype: str) -> int:
    if dtype == "bool" or dtype.startswith(("float8", "int8", "uint8")):
        return 1
    return 2 if dtype.endswith("16") else 8 if dtype.endswith("64") else 16 if dtype.endswith("128") else 4


def _matmul(device: Device, kernel: Matmul) -> float:
    batch, m, n, k = kernel.batch, kernel.m, kernel.n, kernel.k
    traffic = batch * (m * k + k * n + m * n) * _item_bytes(kernel.dtype)
    memory = traffic / (device.memory_bandwidth * device.matmul_memory_efficiency)
    rate = device.peak_flops(kernel.dtype) * device.matmul_efficiency
    tiled = device.multiprocessors > 1 and kernel.flops > 0
    compute = _best_tiling(device, kernel, rate) if tiled else kernel.flops / rate
    # A core first packs its operands and then multiplies them.
    return device.matmul_latency + (compute + memory if device.device_type == "cpu" else overlapped(compute, memory))


def _best_tiling(device: Device, kernel: Matmul, rate: float) -> float:
    """Returns a matmul's compute time with the best size of tile.

    Multiprocessors take output tiles in waves. Smaller tiles fill the device sooner, at a lower rate.
    """
    units, small = device.multiprocessors, device.small_tile_efficiency
    element = 2 * kernel.k * units / rate + device.tile_latency / _LARGE_TILE  # seconds, on one multiprocessor
    long, short = (kernel.m, kernel.n) if kernel.m > kernel.n else (kernel.n, kernel.m)
    times = []
    for height, width, efficiency in ((256, 128, 1.0), (128, 64, small**0.5), (64, 32, small)):
        tiles = kernel.batch * -(-long // height) * -(-short // width)
        wave = height * width * element / efficiency
        if tiles > units:
            times.append(wave * (tiles + device.wave_waste * (-tiles % units)) / units)
        else:
            # Idle multiprocessors can share the contraction, at the price of a second kernel that adds up.
            times.append(min(wave, wave / min(units // tiles, _MOST_SPLITS) + device.matmul_latency))
    return min(times)


def _attention(device: Device, kernel: Attention) -> float:
    units = device.multiprocessors
    rows = kernel.batch * kernel.heads * kernel.queries
    rate = device.peak_flops(kernel.dtype) * device.attention_efficiency
    rate *= device.early_attention_efficiency if kernel.early else 1
    per_row = 4 * kernel.keys * kernel.head_dim / rate
    all_tiles = rows * (per_row * kernel.density + device.attention_tile_latency / (_QUERY_TILE * units))
    # However few tiles there are, the one that sees every key runs on one multiprocessor.
    longest_tile = min(rows, kernel.queries, _QUERY_TILE) * per_row * units if units > 1 else 0.0
    compute = overlapped(all_tiles, longest_tile)
    elements = 2 * (rows + kernel.batch * kernel.kv_heads * kernel.keys) * kernel.head_dim
    memory = elements * _item_bytes(kernel.dtype) / (device.memory_bandwidth * device.attention_memory_efficiency)
    return device.attention_latency + (compute * _BACKWARD_WORK + 2 * memory if kernel.backward else compute + memory)
