"""Runs the tokenizer manager, and does the I/O that it asks for."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import Tokenizer

from continuo.configs.derived import adapter_paths, media_domains
from continuo.configs.model import ModelDescription
from continuo.configs.settings import EngineSettings
from continuo.configs.tokenizer import TokenizerSpec
from continuo.managers.tokenizer import TokenizerManager


class InputProcessor(TokenizerManager):
    def __init__(
        self,
        settings: EngineSettings,
        model: ModelDescription,
        tokenizer: Tokenizer,
        max_model_len: int,
        adapter_tokenizers: Mapping[str, TokenizerSpec],
        check_grammar: Callable[[str], Any],
    ) -> None:
        read_image = None
        if model.shape.vision:
            from continuo.engine.images.sources import ImageReader

            read_image = ImageReader(media_domains(settings), settings.max_image_pixels)

        def check(grammar: str) -> None:
            future = check_grammar(grammar)
            if future is not None and future.result():
                raise ValueError(future.result())

        super().__init__(
            model,
            tokenizer,
            max_model_len,
            check,
            settings.tool_call_parser,
            settings.reasoning_parser,
            list(adapter_paths(settings)),
            read_image,
            settings.enable_return_routed_experts,
            allow_control_tokens=settings.allow_control_tokens,
            adapter_tokenizers=adapter_tokenizers,
        )
