"""diffusers' pipelines in three stages. Each loads the pipeline without the others' parts."""

import abc
import inspect
import queue
import threading
from collections.abc import Callable, Generator
from typing import Any, ClassVar

import diffusers
import numpy as np
import torch
import transformers
from torch import Tensor

from continuo.engine.plugins.torch_setup import DType, set_up
from continuo.managers.plugins import DiffusionRequest, Picture, Progress, Stage, StagedPlugin, Tensors

_diffusers: Any = diffusers
Replies = Generator[Progress | Picture, None, Tensors | None]


class _Cancelled(Exception):
    pass


class _Pipeline(StagedPlugin[DiffusionRequest, Progress | Picture]):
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
        """With a list of devices, each of a stage's workers takes the next."""
        for library in (_diffusers.utils, transformers):
            library.logging.set_verbosity_error(), library.logging.disable_progress_bar()
        own_device = device if isinstance(device, str) else device[stage.worker % len(device)] if device else "auto"
        self._stage, (self._device, own_dtype) = stage.name, set_up(own_device, dtype, threads, self.gpu_dtype)
        kind = getattr(diffusers, self.class_name)
        others = dict.fromkeys(part for name, parts in self.parts.items() if name != stage.name for part in parts)
        try:
            if (found := kind.load_config(model, revision=revision).get("_class_name")) != self.class_name:
                raise ValueError(f"{model} is a {found}, and this plugin runs a {self.class_name}")
            options = {
                "revision": revision,
                "dtype": self._dtype_of(stage.name, own_dtype),
                "use_safetensors": True,
            }
            self._pipeline = kind.from_pretrained(model, **options, **others).to(self._device)
            self._take_scale(
                self._pipeline, _diffusers.AutoencoderKL.load_config(model, subfolder="vae", revision=revision)
            )
        except OSError as error:
            raise ValueError(f"{model} cannot be loaded: {error}") from None
        self._pipeline.set_progress_bar_config(disable=True)

    def run(self, request: DiffusionRequest, tensors: Tensors) -> Replies:
        tensors = {name: own.to(self._device) for name, own in tensors.items()}
        if self._stage == "denoiser":
            return {"latents": (yield from self._denoise(request, tensors))}
        with torch.no_grad():
            if self._stage == "text_encoder":
                self._check(request)
                negative = {"negative_prompt": request.negative_prompt, "do_classifier_free_guidance": True}
                embeddings = self._encode(prompt=request.prompt, device=self._device, **negative)
                return dict(zip(("prompt_embeds", "negative_prompt_embeds"), embeddings, strict=True))
            pictures = self._decode(tensors["latents"])
        for pixels in map(np.asarray, pictures):
            yield Picture(pixels.tobytes(), pixels.shape[1], pixels.shape[0])
        return None

    def _denoise(self, request: DiffusionRequest, embeddings: Tensors) -> Generator[Progress, None, Tensor]:
        width, height = request.size or (None, None)
        given = {
            "width": width,
            "height": height,
            "num_inference_steps": request.steps,
            "guidance_scale": request.guidance,
        }
        options = {name: own for name, own in (given | self._own_options(request)).items() if own is not None}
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

        return (yield from _reports_of(denoise))

    def _check_size(self, request: DiffusionRequest, multiple: int) -> None:
        if request.size and any(side % multiple for side in request.size):
            raise ValueError(f"this model needs a width and a height that are multiples of {multiple}")

    def _dtype_of(self, stage: str, dtype: torch.dtype) -> torch.dtype:
        return dtype

    @abc.abstractmethod
    def _take_scale(self, pipeline: Any, vae_config: dict[str, Any]) -> None:
        """A pipeline asks its VAE how large the latents are, and two stages have none."""

    @abc.abstractmethod
    def _check(self, request: DiffusionRequest) -> None: ...

    @abc.abstractmethod
    def _encode(self, **options: Any) -> Any: ...

    @abc.abstractmethod
    def _own_options(self, request: DiffusionRequest) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _decode(self, latents: Tensor) -> Any:
        """PIL images."""


class StableDiffusion(_Pipeline):
    class_name, gpu_dtype = "StableDiffusionPipeline", torch.float16
    parts: ClassVar = {
        "text_encoder": ("tokenizer", "text_encoder"),
        "denoiser": ("unet",),
        "vae_decoder": ("vae", "safety_checker", "feature_extractor"),
    }

    def _take_scale(self, pipeline: Any, vae_config: dict[str, Any]) -> None:
        pipeline.vae_scale_factor = 2 ** (len(vae_config["block_out_channels"]) - 1)

    def _check(self, request: DiffusionRequest) -> None:
        if request.frames is not None:
            raise ValueError("this model makes images, not videos")
        self._check_size(request, 8)

    def _encode(self, **options: Any) -> Any:
        return self._pipeline.encode_prompt(num_images_per_prompt=1, **options)

    def _own_options(self, request: DiffusionRequest) -> dict[str, Any]:
        return {"num_images_per_prompt": request.count}

    def _decode(self, latents: Tensor) -> Any:
        pipeline, vae = self._pipeline, self._pipeline.vae
        decoded = vae.decode(latents.to(vae.dtype) / vae.config.scaling_factor, return_dict=False)[0]
        decoded, blanked = pipeline.run_safety_checker(decoded, self._device, vae.dtype)
        return pipeline.image_processor.postprocess(decoded, "pil", blanked and [not own for own in blanked])


class Wan(_Pipeline):
    class_name, gpu_dtype = "WanPipeline", torch.bfloat16
    parts: ClassVar = {
        "text_encoder": ("tokenizer", "text_encoder"),
        "denoiser": ("transformer", "transformer_2"),
        "vae_decoder": ("vae",),
    }

    def _dtype_of(self, stage: str, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if stage == "vae_decoder" else dtype  # its VAE loses much in 16 bits

    def _take_scale(self, pipeline: Any, vae_config: dict[str, Any]) -> None:
        pipeline.vae_scale_factor_temporal = vae_config.get("scale_factor_temporal") or 4
        pipeline.vae_scale_factor_spatial = vae_config.get("scale_factor_spatial") or 8

    def _check(self, request: DiffusionRequest) -> None:
        if request.frames is None:
            raise ValueError("this model makes videos, not images")
        if request.frames % (step := self._pipeline.vae_scale_factor_temporal) != 1:
            raise ValueError(f"this model needs a number of frames that is one more than a multiple of {step}")
        self._check_size(request, 2 * self._pipeline.vae_scale_factor_spatial)

    def _encode(self, **options: Any) -> Any:
        length = inspect.signature(self._pipeline.__call__).parameters["max_sequence_length"].default
        return self._pipeline.encode_prompt(max_sequence_length=length, **options)  # its own default is another

    def _own_options(self, request: DiffusionRequest) -> dict[str, Any]:
        return {"num_frames": request.frames}

    def _decode(self, latents: Tensor) -> Any:
        vae = self._pipeline.vae
        mean, deviation = (
            latents.new_tensor(own)[:, None, None, None] for own in (vae.config.latents_mean, vae.config.latents_std)
        )
        # Dividing by the reciprocal rounds as the pipeline does.
        decoded = vae.decode(latents / (1 / deviation) + mean, return_dict=False)[0]
        return self._pipeline.video_processor.postprocess_video(decoded, "pil")[0]


def _reports_of(work: Callable[[Callable[[Progress], None]], Tensor]) -> Generator[Progress, None, Tensor]:
    """A pipeline reports by callback, so it runs on a thread. Closing the generator stops it at its next step."""
    news, is_closed = queue.SimpleQueue[Progress | Tensor | BaseException](), threading.Event()

    def report(progress: Progress) -> None:
        if is_closed.is_set():
            raise _Cancelled
        news.put(progress)

    def run() -> None:
        try:
            news.put(work(report))
        except BaseException as error:
            news.put(error)

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        while isinstance(item := news.get(), Progress):
            yield item
    finally:
        is_closed.set()
        thread.join()
    if isinstance(item, BaseException):
        raise item
    return item
