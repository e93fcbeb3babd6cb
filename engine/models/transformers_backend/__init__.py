"""The slower path, on which a model runs through transformers' own code."""
