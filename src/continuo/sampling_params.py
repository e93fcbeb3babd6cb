"""Sampling parameters, at the path that vLLM's scripts import them from."""

from continuo.entrypoints.offline.params import BeamSearchParams, RequestOutputKind, StructuredOutputsParams
from continuo.managers.sampling_params import SamplingParams

__all__ = ["BeamSearchParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
