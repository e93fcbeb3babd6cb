# Split stages on a Ray cluster, which --ray-address or RAY_ADDRESS names.
# continuo serve --config configs/ray.yaml
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
distributed-executor-backend: ray
prefill-workers: 1
decode-workers: 1
threads: 1  # the CPUs that Ray sets aside for each worker
