"""Presents a GGUF model as an ordinary checkpoint: a config, a tokenizer, and an index of its tensors."""
