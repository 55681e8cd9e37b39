"""Downloads in a subprocess, from a fake hub on loopback, with timeouts that overflow the hub's HTTP client."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

MODEL_DOWNLOAD_PROGRAM = "from engine.catalog import download_snapshot; download_snapshot('some/model')"
EMBEDDER_DOWNLOAD_PROGRAM = """
from knowledge.vectors import embedder, minilm
embedder.download_embedding_model(minilm.MODEL_NAME)
"""
WHISPER_DOWNLOAD_PROGRAM = """
import subprocess, sys
from runtime.environment import build_hub_environment
program = "from knowledge.speech.whisper import _load_model; _load_model('some/model')"
subprocess.run([sys.executable, "-c", program], env=build_hub_environment())
"""


class ForbiddenHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    def do_HEAD(self):
        self.send_error(403)


@pytest.fixture
def run_download(tmp_path):
    """Return a function that runs a program against the hub and returns the last line of its stderr."""

    def run_program(program, timeout):
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": timeout,
            "HF_HUB_DOWNLOAD_TIMEOUT": timeout,
        }
        result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
        return result.stderr.splitlines()[-1]

    with ThreadingHTTPServer(("127.0.0.1", 0), ForbiddenHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield run_program
        server.shutdown()


@pytest.mark.parametrize(
    "program",
    [MODEL_DOWNLOAD_PROGRAM, EMBEDDER_DOWNLOAD_PROGRAM, WHISPER_DOWNLOAD_PROGRAM],
    ids=["model", "embedder", "whisper"],
)
def test_download_with_oversized_timeout_reports_hub_status(run_download, program):
    assert "403 Forbidden" in run_download(program, "1500000000")


def test_download_reports_non_integer_timeout(run_download):
    message = run_download(MODEL_DOWNLOAD_PROGRAM, "soon")
    assert "ModelError" in message
    assert "'soon'" in message
