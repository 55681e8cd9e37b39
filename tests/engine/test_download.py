import errno
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from engine import catalog
from engine.mlx.model import MlxModel
from engine.model import DiskFullError, ModelConnectionError, ModelError

DOWNLOAD_PROGRAM = """
import sys
from engine.catalog import download_snapshot
from engine.model import ModelError
try:
    download_snapshot(sys.argv[1])
    print("ok")
except ModelError as error:
    print(type(error).__name__)
"""


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Simulate a hub with a 20 GB model, of which 5 GB are already cached."""
    hub = SimpleNamespace(free_disk_bytes=10**12, error=None, download_count=0)

    def snapshot_download(name, allow_patterns, local_files_only=False, dry_run=False):
        if local_files_only:
            raise FileNotFoundError
        if dry_run:
            return [SimpleNamespace(file_size=5 * 10**9, will_download=shard_index > 0) for shard_index in range(4)]
        hub.download_count += 1
        if hub.error:
            raise hub.error
        return tmp_path

    def get_disk_usage(directory):
        directory.stat()  # Like shutil.disk_usage, this raises an error if the directory does not exist.
        return SimpleNamespace(free=hub.free_disk_bytes)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "missing/hub/cache"))
    monkeypatch.setattr("shutil.disk_usage", get_disk_usage)
    return hub


def test_download_requires_disk_space_for_missing_files(hub, tmp_path):
    hub.free_disk_bytes = 15 * 10**9
    with pytest.raises(DiskFullError, match=r"needs 16\.0 GB where 15\.0 GB are free"):
        catalog.download_snapshot("a/model")
    assert hub.download_count == 0
    hub.free_disk_bytes = 16 * 10**9
    assert catalog.download_snapshot("a/model") == tmp_path


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), DiskFullError),
        (RuntimeError("Data processing error: No space left on device (os error 28)"), DiskFullError),
        (RuntimeError("Permission denied (os error 13)"), ModelError),
        (RuntimeError("Connection reset by peer (os error 54)"), ModelConnectionError),
        (OverflowError("timeout is too large"), ModelError),
    ],
)
def test_download_error_is_classified_by_cause(hub, error, expected_type):
    hub.error = error
    with pytest.raises(ModelError) as exc_info:
        catalog.download_snapshot("a/model")
    assert exc_info.type is expected_type
    assert f"{type(error).__name__}: {error}" in str(exc_info.value)


def test_download_error_names_root_cause_without_url_secrets(hub):
    hub.error = OSError("wrapper")
    hub.error.__cause__ = ConnectionError("http://user:secret@127.0.0.1:9/file?signature=secret\nrefused")
    with pytest.raises(ModelConnectionError, match=r"\(ConnectionError: http://127\.0\.0\.1:9/file refused\)"):
        catalog.download_snapshot("a/model")


def test_model_logs_permanent_download_error(hub, tmp_path):
    hub.error = OverflowError("timeout is too large")
    with capture_logs() as log_events, pytest.raises(ModelError):
        MlxModel("a/model", tmp_path)._load_runtime()
    assert "OverflowError: timeout is too large" in log_events[-1]["error"]


def test_model_retries_download_with_exponential_backoff(hub, tmp_path, monkeypatch):
    model = MlxModel("a/model", tmp_path)
    delays = []
    hub.free_disk_bytes = 0

    def record_delay(delay_seconds):
        delays.append(delay_seconds)
        if len(delays) == 7:
            hub.free_disk_bytes = 10**12

    monkeypatch.setattr(model._closing, "wait", record_delay)
    assert model._resolve_model_directory() == tmp_path
    assert delays == [10, 20, 40, 80, 160, 300, 300]


@pytest.mark.usefixtures("tiny_model_directory")  # Building the tiny model puts the fallback model in the hub cache.
@pytest.mark.parametrize(
    ("model_name", "status_code", "expected_outcome", "expects_request"),
    [
        (catalog.FALLBACK_MODEL, 404, "ok", False),
        ("not a / name", 404, "ModelError", False),
        ("nobody/nothing", 404, "ModelError", True),
        ("nobody/nothing", 503, "ModelConnectionError", True),
    ],
)
def test_download_contacts_hub_only_when_necessary(model_name, status_code, expected_outcome, expects_request):
    request_paths = []

    class ErrorHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            request_paths.append(self.path)
            self.send_error(status_code)

    with HTTPServer(("127.0.0.1", 0), ErrorHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-c", DOWNLOAD_PROGRAM, model_name]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        server.shutdown()
    assert result.stdout.strip() == expected_outcome
    assert bool(request_paths) == expects_request
