# Two copies of the model behind one endpoint.
# continuo serve --config configs/replicas.yaml
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
data-parallel-size: 2
