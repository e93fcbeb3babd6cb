"""Audio and video, through the libraries of the speech and diffusion extras."""
