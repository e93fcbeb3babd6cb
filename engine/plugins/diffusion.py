"""Runs diffusers' pipelines in three stages. Each stage loads the pipeline without the other stages' parts."""

import abc
import inspect
import itertools
import queue
import threading
from collections.abc import Callable, Generator
from typing import Any, ClassVar

import diffusers
import numpy as np
import torch
import transformers
from torch import Tensor

from continuo.configs.errors import BadInputError
from continuo.engine.plugins.pretrained import load_pretrained
from continuo.engine.plugins.torch_setup import DType, set_up
from continuo.managers.plugins import DiffusionRequest, Picture, Progress, Stage, StagedPlugin, Tensors
from continuo.managers.prompt_pieces import prompt_pieces

_diffusers: Any = diffusers
_WEIGHTLESS_PARTS = ("tokenizer", "feature_extractor")
Replies = Generator[Progress | Picture, None, Tensors | None]


class _Cancelled(Exception):
    pass


class _Pipeline(StagedPlugin[DiffusionRequest, Progress | Picture]):
    """One stage of a pipeline. A subclass supplies what differs between pipelines."""

    category = "diffusion"
    class_name: ClassVar[str]
    parts: ClassVar[dict[str, tuple[str, ...]]]  # by stage
    gpu_dtype: ClassVar[torch.dtype]

    def __init__(
        self,
        stage: Stage,
        model: str,
        revision: str | None = None,
        device: str | list[str] = "auto",
        dtype: DType = "auto",
        threads: int | None = None,
    ) -> None:
        """Loads a stage's parts from the folder `model`, into which the server has fetched `revision`.

        With a list of devices, each of a stage's workers takes the next.
        """
        for library in (_diffusers.utils, transformers):
            library.logging.set_verbosity_error()
            library.logging.disable_progress_bar()
        if not isinstance(device, str):
            device = device[stage.worker % len(device)] if device else "auto"
        self._stage = stage.name
        self._device, chosen_dtype = set_up(device, dtype, threads, self.gpu_dtype)
        try:
            self._pipeline = self._load(model, self._dtype_of(stage.name, chosen_dtype))
            self._set_vae_scale(self._pipeline, _diffusers.AutoencoderKL.load_config(model, subfolder="vae"))
        except OSError as error:
            raise BadInputError(f"the model cannot be loaded: {error}") from None
        self._pipeline.set_progress_bar_config(disable=True)

    def run(self, request: DiffusionRequest, tensors: Tensors) -> Replies:
        tensors = {name: tensor.to(self._device) for name, tensor in tensors.items()}
        if self._stage == "denoiser":
            latents = yield from self._denoise(request, tensors)
            return {"latents": latents}
        with torch.no_grad():
            if self._stage == "text_encoder":
                self._check(request)
                return self._embed(request)
            pictures = self._decode(tensors["latents"])
        for pixels in map(np.asarray, pictures):
            yield Picture(pixels.tobytes(), pixels.shape[1], pixels.shape[0])
        return None

    def _load(self, folder: str, dtype: torch.dtype) -> Any:
        """Returns the pipeline, with None for each part that belongs to another stage."""
        pipeline_class = getattr(diffusers, self.class_name)
        index = pipeline_class.load_config(folder)
        found = index.get("_class_name")
        if found != self.class_name:
            raise BadInputError(f"the model is a {found}, and this plugin runs a {self.class_name}")
        parts = dict.fromkeys(part for stage, names in self.parts.items() if stage != self._stage for part in names)
        for part in self.parts[self._stage]:
            if model_class := _model_class(part, index):
                parts[part] = load_pretrained(model_class, folder, self._device, subfolder=part, dtype=dtype)
        return pipeline_class.from_pretrained(folder, use_safetensors=True, dtype=dtype, **parts)

    def _embed(self, request: DiffusionRequest) -> Tensors:
        """Encodes a long prompt a piece at a time. The denoiser attends to any number of embeddings."""
        prompts = prompt_pieces(request.prompt, self._count_tokens, self._max_tokens())
        negatives = prompt_pieces(request.negative_prompt or "", self._count_tokens, self._max_tokens())
        pairs = [
            self._encode(prompt=prompt, negative_prompt=negative, do_classifier_free_guidance=True, device=self._device)
            for prompt, negative in itertools.zip_longest(prompts, negatives, fillvalue="")
        ]
        return {
            "prompt_embeds": torch.cat([positive for positive, _ in pairs], dim=1),
            "negative_prompt_embeds": torch.cat([negative for _, negative in pairs], dim=1),
        }

    def _count_tokens(self, text: str) -> int:
        return len(self._pipeline.tokenizer(text).input_ids)

    def _denoise(self, request: DiffusionRequest, embeddings: Tensors) -> Generator[Progress, None, Tensor]:
        width, height = request.size or (None, None)
        given = {
            "width": width,
            "height": height,
            "num_inference_steps": request.steps,
            "guidance_scale": request.guidance,
            **self._extra_options(request),
        }
        options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        # On the CPU, so that a seed gives the same noise on any device.
        options |= {"generator": torch.Generator().manual_seed(request.seed), "output_type": "latent"}

        def denoise(report: Callable[[Progress], None]) -> Tensor:
            def after_step(pipeline: Any, step: int, *_: Any) -> dict[str, Any]:
                report(Progress(step + 1, pipeline.num_timesteps))
                return {}

            latents: Tensor = self._pipeline(
                **embeddings, **options, callback_on_step_end=after_step, return_dict=False
            )[0]
            return latents

        return (yield from _yield_progress(denoise))

    def _check_size(self, request: DiffusionRequest, multiple: int) -> None:
        if request.size and any(side % multiple for side in request.size):
            raise BadInputError(f"this model needs a width and a height that are multiples of {multiple}")

    def _dtype_of(self, stage: str, dtype: torch.dtype) -> torch.dtype:
        return dtype

    @abc.abstractmethod
    def _set_vae_scale(self, pipeline: Any, vae_config: dict[str, Any]) -> None:
        """Tells the pipeline how large the latents are. It would ask its VAE, which two of the stages lack."""

    @abc.abstractmethod
    def _check(self, request: DiffusionRequest) -> None:
        """Raises a `BadInputError` for a request that this pipeline cannot serve."""

    @abc.abstractmethod
    def _max_tokens(self) -> int:
        """Returns how many tokens the text encoder reads at once, special ones included."""

    @abc.abstractmethod
    def _encode(self, **options: Any) -> Any:
        """Returns the embeddings of a prompt and of its negative prompt."""

    @abc.abstractmethod
    def _extra_options(self, request: DiffusionRequest) -> dict[str, Any]:
        """Returns the denoising options that only this pipeline takes."""

    @abc.abstractmethod
    def _decode(self, latents: Tensor) -> Any:
        """Returns the latents as PIL images."""


class StableDiffusion(_Pipeline):
    class_name = "StableDiffusionPipeline"
    gpu_dtype = torch.float16
    parts: ClassVar = {
        "text_encoder": ("tokenizer", "text_encoder"),
        "denoiser": ("unet",),
        "vae_decoder": ("vae", "safety_checker", "feature_extractor"),
    }

    def _set_vae_scale(self, pipeline: Any, vae_config: dict[str, Any]) -> None:
        pipeline.vae_scale_factor = 2 ** (len(vae_config["block_out_channels"]) - 1)

    def _check(self, request: DiffusionRequest) -> None:
        if request.frames is not None:
            raise BadInputError("this model makes images, not videos")
        self._check_size(request, 8)

    def _max_tokens(self) -> int:
        return int(self._pipeline.tokenizer.model_max_length)

    def _encode(self, **options: Any) -> Any:
        return self._pipeline.encode_prompt(num_images_per_prompt=1, **options)

    def _extra_options(self, request: DiffusionRequest) -> dict[str, Any]:
        return {"num_images_per_prompt": request.count}

    def _decode(self, latents: Tensor) -> Any:
        pipeline = self._pipeline
        vae = pipeline.vae
        decoded = vae.decode(latents.to(vae.dtype) / vae.config.scaling_factor, return_dict=False)[0]
        decoded, blanked = pipeline.run_safety_checker(decoded, self._device, vae.dtype)
        denormalize = blanked and [not is_blanked for is_blanked in blanked]
        return pipeline.image_processor.postprocess(decoded, "pil", denormalize)


class Wan(_Pipeline):
    class_name = "WanPipeline"
    gpu_dtype = torch.bfloat16
    parts: ClassVar = {
        "text_encoder": ("tokenizer", "text_encoder"),
        "denoiser": ("transformer", "transformer_2"),
        "vae_decoder": ("vae",),
    }

    def _dtype_of(self, stage: str, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if stage == "vae_decoder" else dtype  # its VAE loses much in 16 bits

    def _set_vae_scale(self, pipeline: Any, vae_config: dict[str, Any]) -> None:
        pipeline.vae_scale_factor_temporal = vae_config.get("scale_factor_temporal") or 4
        pipeline.vae_scale_factor_spatial = vae_config.get("scale_factor_spatial") or 8

    def _check(self, request: DiffusionRequest) -> None:
        if request.frames is None:
            raise BadInputError("this model makes videos, not images")
        step = self._pipeline.vae_scale_factor_temporal
        if request.frames % step != 1:
            raise BadInputError(f"this model needs a number of frames that is one more than a multiple of {step}")
        self._check_size(request, 2 * self._pipeline.vae_scale_factor_spatial)

    def _count_tokens(self, text: str) -> int:
        from diffusers.pipelines.wan import pipeline_wan

        return super()._count_tokens(pipeline_wan.prompt_clean(text))  # type: ignore[no-untyped-call]

    def _max_tokens(self) -> int:
        # `encode_prompt` has another default.
        return int(inspect.signature(self._pipeline.__call__).parameters["max_sequence_length"].default)

    def _encode(self, **options: Any) -> Any:
        return self._pipeline.encode_prompt(max_sequence_length=self._max_tokens(), **options)

    def _extra_options(self, request: DiffusionRequest) -> dict[str, Any]:
        return {"num_frames": request.frames}

    def _decode(self, latents: Tensor) -> Any:
        vae = self._pipeline.vae
        mean = latents.new_tensor(vae.config.latents_mean)[:, None, None, None]
        deviation = latents.new_tensor(vae.config.latents_std)[:, None, None, None]
        # Dividing by the reciprocal rounds as the pipeline does.
        decoded = vae.decode(latents / (1 / deviation) + mean, return_dict=False)[0]
        return self._pipeline.video_processor.postprocess_video(decoded, "pil")[0]


def _model_class(part: str, index: dict[str, Any]) -> Any:
    """Returns the class of a part that has weights, or None. A pipeline would not report their missing tensors."""
    library, name = index.get(part) or ("", "")
    if not name or part in _WEIGHTLESS_PARTS:
        return None
    libraries = {"diffusers": diffusers, "transformers": transformers}
    module = libraries.get(library) or getattr(diffusers.pipelines, library, None)
    model_class = getattr(module, name, None)
    if model_class is None:
        raise BadInputError(f"its {part} is a {library}.{name}, which neither diffusers nor transformers has")
    return model_class


def _yield_progress(work: Callable[[Callable[[Progress], None]], Tensor]) -> Generator[Progress, None, Tensor]:
    """Runs `work` on a thread, yields what it reports by callback, and returns its result.

    Closing the generator stops the work at its next report.
    """
    outputs = queue.SimpleQueue[Progress | Tensor | BaseException]()
    is_closed = threading.Event()

    def report(progress: Progress) -> None:
        if is_closed.is_set():
            raise _Cancelled
        outputs.put(progress)

    def run() -> None:
        try:
            outputs.put(work(report))
        except BaseException as error:
            outputs.put(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        while isinstance(item := outputs.get(), Progress):
            yield item
    finally:
        is_closed.set()
        thread.join()
    if isinstance(item, BaseException):
        raise item
    return item
