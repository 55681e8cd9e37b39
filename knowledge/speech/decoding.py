"""Opens audio files.

libsndfile cannot decode AAC, and the wheels that can are GPL-licensed, so a system program converts such files.
"""

import shutil
import subprocess
from contextlib import suppress
from tempfile import TemporaryDirectory

import soundfile

from knowledge.errors import ParseError

SAMPLE_RATE_HZ = 16_000
MAX_AUDIO_MINUTES = 60
# Playlist formats are excluded, because a playlist can reference other files.
ALLOWED_CONTAINER_FORMATS = "mov,aac,amr,matroska,ogg,caf,asf,mp3,wav,flac,aiff"
INVALID_AUDIO_MESSAGE = "It is damaged, or not a kind of audio that can be read here: send it as a voice note."


def open_audio(path: str) -> soundfile.SoundFile:
    """Open `path`, converting it to WAV if libsndfile cannot decode it. Raise ParseError if the conversion fails."""
    with suppress(soundfile.SoundFileError):
        return soundfile.SoundFile(path)
    with TemporaryDirectory() as directory:  # The open file remains readable after it is unlinked.
        wav_path = f"{directory}/audio.wav"
        command = _build_conversion_command(path, wav_path)
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if result.returncode:
            raise ParseError(INVALID_AUDIO_MESSAGE)
        return soundfile.SoundFile(wav_path)


def _build_conversion_command(input_path: str, wav_path: str) -> list[str]:
    if shutil.which("ffmpeg"):
        max_seconds = MAX_AUDIO_MINUTES * 60 + 1  # The extra second lets the caller detect a longer recording.
        input_options = ["-format_whitelist", ALLOWED_CONTAINER_FORMATS, "-i", f"file:{input_path}"]
        output_options = ["-t", str(max_seconds), "-vn", "-ac", "1", "-ar", str(SAMPLE_RATE_HZ)]
        return ["ffmpeg", *input_options, *output_options, wav_path]
    if shutil.which("afconvert"):  # macOS includes afconvert.
        return ["afconvert", "-f", "WAVE", "-d", f"LEI16@{SAMPLE_RATE_HZ}", input_path, wav_path]
    raise ParseError("It is damaged, or not OGG, MP3, WAV or FLAC audio: for other kinds, install ffmpeg.")
