"""Splits audio at its pauses and transcribes each window with Whisper. This module runs in a worker process."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray
from scipy.signal import resample_poly

from knowledge.errors import ParseError
from knowledge.speech.decoding import INVALID_AUDIO_MESSAGE, MAX_AUDIO_MINUTES, SAMPLE_RATE_HZ, open_audio
from runtime.root_cause import describe_root_cause

type AudioSamples = NDArray[np.float32]

WINDOW_SECONDS = 30  # The length of Whisper's input.
PAUSE_SEARCH_SECONDS = 10  # A window is split at the quietest frame in this many final seconds.
WINDOW_SAMPLES = WINDOW_SECONDS * SAMPLE_RATE_HZ
FRAME_SAMPLES = SAMPLE_RATE_HZ // 5  # Loudness is measured in frames of 200 ms.
SILENCE_RMS_THRESHOLD = 0.002  # About -54 dBFS.
MIN_PEAK_TO_MEDIAN_RATIO = 1.1  # Audio whose loudness varies less than this is stationary noise.


def transcribe_audio(model_name: str, path: str) -> Iterator[str]:
    """Yield the transcript of each window that contains speech. Raise ParseError if none does."""
    has_speech = False
    for samples in _iter_windows(path):
        if not _may_contain_speech(samples):
            continue
        if text := _transcribe_window(model_name, samples):
            has_speech = True
            yield text
    if not has_speech:
        raise ParseError("No speech can be heard in it: record it again.")


def _iter_windows(path: str) -> Iterator[AudioSamples]:
    """Yield mono windows of at most WINDOW_SECONDS that end in a pause, so that no word is split."""
    try:
        with open_audio(path) as audio:
            if audio.frames > MAX_AUDIO_MINUTES * 60 * audio.samplerate:
                raise ParseError(f"It is longer than {MAX_AUDIO_MINUTES} minutes: send it in parts.")
            buffer: AudioSamples = np.zeros(0, np.float32)
            while len(block := audio.read(WINDOW_SECONDS * audio.samplerate, "float32", always_2d=True)):
                mono_samples = resample_poly(block.mean(axis=1), SAMPLE_RATE_HZ, audio.samplerate)
                buffer = np.concatenate([buffer, mono_samples])
                while len(buffer) > WINDOW_SAMPLES:
                    window, buffer = np.split(buffer, [_find_split_index(buffer)])
                    yield window
            if len(buffer):
                yield buffer
    except soundfile.SoundFileError as error:
        raise ParseError(INVALID_AUDIO_MESSAGE) from error


def _find_split_index(samples: AudioSamples) -> int:
    """Return the center of the quietest frame in the last PAUSE_SEARCH_SECONDS of the first window."""
    search_start = WINDOW_SAMPLES - PAUSE_SEARCH_SECONDS * SAMPLE_RATE_HZ
    frame_index = int(_compute_frame_rms(samples[search_start:WINDOW_SAMPLES]).argmin())
    return search_start + frame_index * FRAME_SAMPLES + FRAME_SAMPLES // 2


def _may_contain_speech(samples: AudioSamples) -> bool:
    """Return False for silence and stationary noise, for which Whisper hallucinates text."""
    frame_rms = _compute_frame_rms(samples)
    threshold = max(SILENCE_RMS_THRESHOLD, MIN_PEAK_TO_MEDIAN_RATIO * float(np.median(frame_rms)))
    return bool(frame_rms.max() > threshold)


def _compute_frame_rms(samples: AudioSamples) -> AudioSamples:
    """Return the RMS amplitude of each frame, without its DC offset. The last frame is padded with zeros."""
    frames = np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)
    frame_rms: AudioSamples = frames.std(axis=1)
    return frame_rms


def _transcribe_window(model_name: str, samples: AudioSamples) -> str:
    processor, model = _load_model(model_name)
    features = processor(samples, sampling_rate=SAMPLE_RATE_HZ, return_tensors="pt").input_features
    options = {"task": "transcribe"} if getattr(model.generation_config, "is_multilingual", False) else {}
    tokens = model.generate(features, **options)
    return str(processor.batch_decode(tokens, skip_special_tokens=True)[0]).strip()


@cache
def _load_model(model_name: str) -> tuple[Any, Any]:
    """Return the processor and the model, downloading them only if they are not cached."""
    with suppress(OSError, ValueError):  # The model is not in the cache.
        return _load_pretrained(model_name, local_files_only=True)
    try:
        return _load_pretrained(model_name, local_files_only=False)
    except Exception as error:  # The hub's client propagates the exceptions of several libraries.
        raise ParseError(
            f"The speech model {model_name} cannot be loaded ({describe_root_cause(error)}): "
            "fix that error, or check PINYON_WHISPER_MODEL."
        ) from error


def _load_pretrained(name: str, *, local_files_only: bool) -> tuple[Any, Any]:
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    model = WhisperForConditionalGeneration.from_pretrained(name, local_files_only=local_files_only, dtype="float32")
    return WhisperProcessor.from_pretrained(name, local_files_only=local_files_only), model
