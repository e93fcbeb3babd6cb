# Images and videos, each as three stages. It needs the diffusion extra.
# IMAGE_MODEL=... VIDEO_MODEL=... continuo serve --config configs/diffusion.yaml
version: 1
models:
  diffusion:
    - name: images
      plugin: stable-diffusion
      parameters:
        model: ${IMAGE_MODEL}
      stages:
        denoiser:
          workers: ${DENOISERS:-1}
    - name: videos
      plugin: wan
      lazy: true
      parameters:
        model: ${VIDEO_MODEL}
