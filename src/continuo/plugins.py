"""All that a plugin needs."""

from continuo.managers.plugins import (
    Audio,
    Category,
    DiffusionRequest,
    EmbeddingRequest,
    Models,
    Picture,
    Plugin,
    Progress,
    Segment,
    SpeechRequest,
    Stage,
    StagedPlugin,
    TextDelta,
    TextRequest,
    TranscriptionRequest,
    Vector,
)

__all__ = [
    "Audio",
    "Category",
    "DiffusionRequest",
    "EmbeddingRequest",
    "Models",
    "Picture",
    "Plugin",
    "Progress",
    "Segment",
    "SpeechRequest",
    "Stage",
    "StagedPlugin",
    "TextDelta",
    "TextRequest",
    "TranscriptionRequest",
    "Vector",
]
