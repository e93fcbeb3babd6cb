# One copy of the model, shared by two ranks.
# continuo serve --config configs/tensor-parallel.yaml
version: 1
model: ibm-granite/granite-3.1-1b-a400m-instruct
tensor-parallel-size: 2
