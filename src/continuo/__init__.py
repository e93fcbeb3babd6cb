"""Continuo, an LLM serving engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from continuo.configs.errors import EngineError, SessionError
    from continuo.entrypoints.async_engine import AsyncEngine
    from continuo.entrypoints.async_session import AsyncSession
    from continuo.entrypoints.llm import LLM
    from continuo.entrypoints.offline.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from continuo.entrypoints.offline.params import PoolingParams, TextPrompt, TokensPrompt
    from continuo.entrypoints.sync_engine import Engine
    from continuo.entrypoints.sync_session import Session
    from continuo.managers.outputs import Classification, Delta, Embedding, Logprob, Output, Ranking, Result, ToolCall
    from continuo.managers.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "AsyncEngine",
    "AsyncSession",
    "Classification",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "Delta",
    "Embedding",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "Engine",
    "EngineError",
    "Logprob",
    "Output",
    "PoolingParams",
    "PoolingRequestOutput",
    "Ranking",
    "RequestOutput",
    "Result",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "Session",
    "SessionError",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
]

# Loaded on first use, because child processes and `--help` import this package too.
_HOMES = {
    "AsyncEngine": "entrypoints.async_engine",
    "AsyncSession": "entrypoints.async_session",
    "Session": "entrypoints.sync_session",
    "SessionError": "configs.errors",
    "Engine": "entrypoints.sync_engine",
    "EngineError": "configs.errors",
    "SamplingParams": "managers.sampling_params",
    **dict.fromkeys(["Delta", "Logprob", "Output", "Result", "ToolCall"], "managers.outputs"),
    **dict.fromkeys(["Classification", "Embedding", "Ranking"], "managers.outputs"),
    "LLM": "entrypoints.llm",
    **dict.fromkeys(["PoolingParams", "TextPrompt", "TokensPrompt"], "entrypoints.offline.params"),
    **dict.fromkeys(["CompletionOutput", "RequestOutput", "PoolingRequestOutput"], "outputs"),
    **dict.fromkeys(["ClassificationOutput", "ClassificationRequestOutput"], "outputs"),
    **dict.fromkeys(["EmbeddingOutput", "EmbeddingRequestOutput", "ScoringOutput", "ScoringRequestOutput"], "outputs"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("continuo-llm")
    if name not in _HOMES:
        raise AttributeError(f"module 'continuo' has no attribute {name!r}")
    return getattr(import_module(f"continuo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
