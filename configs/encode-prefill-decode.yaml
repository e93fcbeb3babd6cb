# Images, prompts and decoding each have a worker.
# continuo serve --config configs/encode-prefill-decode.yaml
version: 1
model: HuggingFaceTB/SmolVLM-256M-Instruct
encode-workers: 1
prefill-workers: 1
decode-workers: 1
