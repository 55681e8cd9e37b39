"""Runs the real `pinyon` command in a temporary directory, connected only to fakes on loopback."""

import asyncio
import json
import os
import pty
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from tests.harness.polling import wait_until

REPOSITORY_ROOT = Path(__file__).parents[2]
OWNER_ID = 7


class EchoModelServer:
    """An OpenAI-compatible server that responds immediately with "You said <the prompt's last word>".

    If the last word is "slowly", the response stalls halfway until `resume_event` is set. If it is "call:NAME", the
    response is a call of that tool.
    """

    async def __aenter__(self):
        self.resume_event = asyncio.Event()
        self.stalled_count = 0
        app = web.Application(client_max_size=2**30)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_post("/v1/chat/completions", self._handle_completion)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _list_models(self, request):
        return web.json_response({"data": [{"id": "echo", "max_model_len": 32768}]})

    async def _handle_completion(self, request):
        body = await request.json()
        words = body["messages"][-1]["content"].split()
        last_word = words[-1] if words else ""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def send_chunk(finish_reason=None, **delta):
            chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        with suppress(ConnectionError):
            await response.prepare(request)
            if last_word.startswith("call:"):
                function = {"name": last_word.removeprefix("call:"), "arguments": '{"text": "ping"}'}
                await send_chunk("tool_calls", tool_calls=[{"index": 0, "id": "c1", "function": function}])
            else:
                await send_chunk(content="You said")
                if last_word == "slowly":
                    self.stalled_count += 1
                    await self.resume_event.wait()
                await send_chunk("stop", content=f" {last_word}")
            await response.write(b"data: [DONE]\n\n")
        return response


@dataclass
class ProcessResult:
    exit_code: int
    stdout: str
    stderr: str


class PseudoTerminal:
    """The master side of a pseudo-terminal, which collects the output of `process` and sends it input."""

    def __init__(self, process, master_fd):
        self.process = process
        self.output = ""
        self._master_fd = master_fd
        self._search_offset = 0
        asyncio.get_running_loop().add_reader(master_fd, self._read_output)

    def _read_output(self):
        try:
            self.output += os.read(self._master_fd, 65536).decode(errors="replace")
        except OSError:
            asyncio.get_running_loop().remove_reader(self._master_fd)

    async def expect_output(self, text, then_send=""):
        """Wait for `text` in the output that follows the previous match, and then send `then_send` as input."""
        await wait_until(
            lambda: text in self.output[self._search_offset :], description=lambda: f"{text!r} in {self.output!r}"
        )
        self._search_offset = self.output.index(text, self._search_offset) + len(text)
        os.write(self._master_fd, then_send.encode())

    def close(self):
        asyncio.get_running_loop().remove_reader(self._master_fd)
        os.close(self._master_fd)


class CliHarness:
    """Starts `pinyon` processes that share one home directory, and kills them on `close`."""

    def __init__(self, directory, telegram, model):
        self.directory = directory
        self.home = directory / "home"
        self.telegram = telegram
        self.model = model
        self.bot = telegram.add_bot()
        self.owner = self.bot.get_private_user(OWNER_ID)
        self.processes = []
        self._terminals = []
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("PINYON", "TELEGRAM"))}
        self.env |= {
            "PYTHONPATH": str(REPOSITORY_ROOT),
            "TERM": "xterm",
            "PROMPT_TOOLKIT_NO_CPR": "1",  # A bare pseudo-terminal does not answer cursor position requests.
            "PINYON_HOME": str(self.home),
            "PINYON_MODEL_URL": model.url,
            "PINYON_MODEL_WARM": "false",
            "PINYON_MODEL_CONCURRENCY": "2",
            "PINYON_EMBEDDING_MODEL": "none",
            "TELEGRAM_API_URL": telegram.url,
            "TELEGRAM_BOT_TOKEN": self.bot.token,
            "TELEGRAM_ALLOWED_USERS": str(OWNER_ID),
        }

    async def start(self, *arguments, stream=asyncio.subprocess.PIPE, **env):
        """Start `pinyon` with `arguments`, and return the process. A value of None in `env` unsets the variable."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "bot", *map(str, arguments)),
            stdin=stream,
            stdout=stream,
            stderr=stream,
            cwd=self.directory,
            env={name: str(value) for name, value in (self.env | env).items() if value is not None},
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    async def run(self, *arguments, stdin_text="", **env):
        process = await self.start(*arguments, **env)
        stdout, stderr = await process.communicate(stdin_text.encode())
        return ProcessResult(process.returncode, stdout.decode(), stderr.decode())

    async def start_daemon(self, *arguments, **env):
        """Start `pinyon run`, and return the process once it has polled Telegram."""
        poll_count = self.bot.call_counts["getUpdates"]
        process = await self.start("run", *arguments, **env)
        await wait_until(
            lambda: self.bot.call_counts["getUpdates"] > poll_count or process.returncode is not None,
            description="a poll",
        )
        assert process.returncode is None, await process.stderr.read()
        return process

    async def start_in_terminal(self, *arguments, **env):
        master_fd, slave_fd = pty.openpty()
        process = await self.start(*arguments, stream=slave_fd, **env)
        terminal = PseudoTerminal(process, master_fd)
        self._terminals.append(terminal)
        os.close(slave_fd)
        return terminal

    async def close(self):
        for process in self.processes:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        for terminal in self._terminals:
            terminal.close()
