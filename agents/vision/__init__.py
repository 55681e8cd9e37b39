"""Transcription of images and scanned pages into text, which makes them searchable."""
