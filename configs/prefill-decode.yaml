# One worker reads prompts, so that the other's streams never wait for one.
# continuo serve --config configs/prefill-decode.yaml
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
prefill-workers: 1
decode-workers: 1
