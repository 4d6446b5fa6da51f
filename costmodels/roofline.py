"""Seconds that a device is busy with a kernel, without the cost of launching it."""

from costmodels.hardware import Device
from costmodels.kernels import Attention, Kernel, Matmul


def device_seconds(device: Device, kernel: Kernel) -> float:
    if isinstance(kernel, Matmul):
        traffic = 2 * kernel.batch * (kernel.m * kernel.k + kernel.k * kernel.n + kernel.m * kernel.n)
        compute = kernel.flops / (device.peak_flops(kernel.dtype) * device.matmul_efficiency)
        return device.matmul_latency + max(
            compute, traffic / (device.memory_bandwidth * device.matmul_memory_efficiency)
        )
    if isinstance(kernel, Attention):
        return device.attention_latency + kernel.flops / (device.peak_flops(kernel.dtype) * device.attention_efficiency)
    return device.stream_latency + kernel.bytes / (device.memory_bandwidth * device.stream_efficiency)
