"""Prints one line for each GPU with what NVML says of it, in place of nvidia-smi."""

import pynvml


def describe(index: int) -> str:
    try:
        gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
        rates = pynvml.nvmlDeviceGetUtilizationRates(gpu)
        watts = pynvml.nvmlDeviceGetPowerUsage(gpu) // 1000
        mhz = pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM)
    except pynvml.NVMLError as error:
        return str(error)
    activity = "computing" if rates.memory else "waiting for peers" if rates.gpu else "idle"
    return f"{activity}, {rates.gpu}%, {watts} W, {mhz} MHz"


if __name__ == "__main__":
    pynvml.nvmlInit()
    for index in range(pynvml.nvmlDeviceGetCount()):
        print(f"GPU {index}: {describe(index)}")
