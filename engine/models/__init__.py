"""Model architectures, written against the ops in continuo.kernels. Nothing here opens a file."""
