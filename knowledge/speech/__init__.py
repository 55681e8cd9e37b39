"""Speech-to-text for voice notes and other recordings."""
