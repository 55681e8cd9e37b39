"""Management of Pinyon as a launchd service on macOS."""
