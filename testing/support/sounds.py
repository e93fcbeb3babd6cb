"""Sounds that are not speech, from -1 to 1, at the rate that transcription takes."""

import numpy as np

from continuo.managers.plugins import SPEECH_RATE


def times(seconds):
    return np.arange(round(seconds * SPEECH_RATE)) / SPEECH_RATE


def silence(seconds):
    return np.zeros_like(times(seconds))


def clicks(seconds, every=0.3):
    sound = silence(seconds)
    sound[SPEECH_RATE // 2 :: round(every * SPEECH_RATE)] = 1
    return sound


def hiss(seconds):
    return np.random.default_rng(0).uniform(-1, 1, len(times(seconds)))


def tone(seconds, hertz=440):
    return np.sin(2 * np.pi * hertz * times(seconds))


def hum(seconds, hertz=120):
    """Returns a hum, whose onset the voice detector takes for speech."""
    sound = sum(tone(seconds, hertz * harmonic) / harmonic for harmonic in range(1, 8))
    return sound / np.abs(sound).max()


def melody(seconds):
    notes = [hum(0.25, hertz) * np.exp(-5 * times(0.25)) for hertz in (262, 294, 330, 392)]
    return np.resize(np.concatenate(notes), len(times(seconds)))


def pcm_of(*sounds):
    return (np.concatenate(sounds).clip(-1, 1) * 32767).astype("<i2").tobytes()
