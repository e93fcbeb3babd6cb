"""The Triton back end. With TRITON_INTERPRET=1 its kernels also run on CPU tensors."""

import os

# Fused multiply-adds are the default up to Triton 3.9, which warns that later versions turn them off.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
