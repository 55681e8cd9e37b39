import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy.signal import correlate

from knowledge.errors import ParseError
from knowledge.speech.transcriber import SpeechTranscriber
from knowledge.speech.whisper import MAX_AUDIO_MINUTES, SAMPLE_RATE_HZ, _iter_windows

VOICE_PATH = Path(__file__).parents[2] / "fixtures" / "voice.ogg"  # Generated with espeak-ng and opusenc.


async def test_transcriber_handles_short_and_multi_window_speech(tmp_path):
    speech, sample_rate = soundfile.read(VOICE_PATH)
    long_path = tmp_path / "long.ogg"
    soundfile.write(long_path, np.concatenate([speech, np.zeros(sample_rate * 65), speech]), sample_rate, "OPUS")
    transcriber = SpeechTranscriber("openai/whisper-tiny")
    try:
        assert "garden tomorrow morning" in (await transcriber.transcribe_audio(VOICE_PATH)).lower()
        transcript = (await transcriber.transcribe_audio(long_path)).lower()
        assert transcript.count("garden") == 2
        assert len(transcript.split()) < 24  # No text is hallucinated for the silence.
    finally:
        await transcriber.close()


@pytest.mark.skipif(not (shutil.which("ffmpeg") or shutil.which("afconvert")), reason="no AAC decoder is installed")
@pytest.mark.parametrize("name", ["voice.m4a", "video_note.mp4"])  # Both are transcoded from voice.ogg.
def test_decoded_aac_correlates_with_original(name):
    (decoded_samples,) = _iter_windows(str(VOICE_PATH.with_name(name)))
    (original_samples,) = _iter_windows(str(VOICE_PATH))
    norm_product = np.linalg.norm(decoded_samples) * np.linalg.norm(original_samples)
    assert correlate(decoded_samples, original_samples).max() / norm_product > 0.9


def test_playlist_is_rejected(tmp_path):
    shutil.copy(VOICE_PATH, tmp_path / "private.ogg")
    (tmp_path / "list.m4a").write_text("ffconcat version 1.0\nfile private.ogg\n")
    with pytest.raises(ParseError, match="damaged"):
        list(_iter_windows(str(tmp_path / "list.m4a")))


def test_missing_converter_error_suggests_ffmpeg(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ParseError, match="install ffmpeg"):
        list(_iter_windows(str(VOICE_PATH.with_name("voice.m4a"))))


async def test_invalid_audio_is_rejected_before_model_is_loaded(tmp_path):
    soundfile.write(tmp_path / "silent.ogg", np.zeros(SAMPLE_RATE_HZ * 2), SAMPLE_RATE_HZ, "OPUS")
    soundfile.write(tmp_path / "too_long.wav", np.zeros(100 * 60 * (MAX_AUDIO_MINUTES + 1)), 100)
    noise = np.random.default_rng(0).normal(0, 0.02, SAMPLE_RATE_HZ * 3)
    soundfile.write(tmp_path / "noise.wav", noise, SAMPLE_RATE_HZ)
    (tmp_path / "truncated.ogg").write_bytes(VOICE_PATH.read_bytes()[:100])
    transcriber = SpeechTranscriber(str(tmp_path))
    expected_messages = {
        tmp_path / "silent.ogg": "No speech",
        tmp_path / "noise.wav": "No speech",
        tmp_path / "too_long.wav": "longer than",
        tmp_path / "truncated.ogg": "damaged",
        VOICE_PATH: "speech model",
    }
    try:
        for path, expected_message in expected_messages.items():
            with pytest.raises(ParseError, match=expected_message):
                await transcriber.transcribe_audio(path)
    finally:
        await transcriber.close()


@pytest.mark.parametrize("duration_seconds", [0.01, 29.9, 30, 30.1, 95])
def test_windows_partition_samples_at_pauses(tmp_path, duration_seconds):
    samples = np.random.default_rng(1).uniform(-0.5, 0.5, int(duration_seconds * SAMPLE_RATE_HZ)).astype("float32")
    samples[np.arange(len(samples)) % (7 * SAMPLE_RATE_HZ) > 6 * SAMPLE_RATE_HZ] = 0
    soundfile.write(tmp_path / "a.wav", samples, SAMPLE_RATE_HZ, "FLOAT")
    windows = list(_iter_windows(str(tmp_path / "a.wav")))
    assert np.array_equal(np.concatenate(windows), samples)
    assert max(map(len, windows)) <= 30 * SAMPLE_RATE_HZ
    assert all(not window[-100:].any() for window in windows[:-1])
