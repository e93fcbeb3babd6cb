# continuo serve --config configs/serve.yaml
# Any flag can be a line here. Flags on the command line win.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
served-model-name: smol
port: 8000
max-model-len: 4096
kv-cache-tokens: 32768
max-num-seqs: 64
enable-prefix-caching: true
