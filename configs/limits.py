"""Fixed sizes that the validator, the scheduler and the kernels agree on."""

BLOCK_SIZE = 16  # tokens in a KV block; kBlockSize in the C++ kernels
MAX_LOGPROBS = 20  # kMaxLogprobs in the C++ kernels
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKEN_IDS = 256
MAX_CHOICES = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)
