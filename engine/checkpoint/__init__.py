"""Finds or downloads a checkpoint, and reads its config, tokenizer and other small files. It reads no tensors."""
