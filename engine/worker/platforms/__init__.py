"""The code that differs between a CPU and a GPU: kernels, defaults and memory."""
