from continuo.engine.tensor_rows import TensorRows as TensorRows
