"""`pinyon service install`, run as a real process against a fake launchctl."""

import asyncio

from dotenv import unset_key

from bot.env_file import read_env


async def test_install_saves_proxy_and_hub_secrets_to_env_file_not_plist(cli_harness, launchctl):
    proxy_requests = asyncio.Queue()

    async def record_proxy_request(reader, writer):
        proxy_requests.put_nowait((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.close()

    async with await asyncio.start_server(record_proxy_request, "127.0.0.1") as proxy_server:
        proxy_port = proxy_server.sockets[0].getsockname()[1]
        shell_environment = {
            "http_proxy": f"http://ann:hunter2@127.0.0.1:{proxy_port}",
            "HF_ENDPOINT": cli_harness.model.url,
            "HF_TOKEN": "hf_hunter2",
            "HF_HOME": "hub",
        }
        assert (await cli_harness.run("service", "install", **shell_environment)).exit_code == 0
        [plist] = [job["plist"] for job in launchctl.jobs.values()]
        assert "hunter2" not in str(plist)
        assert plist["EnvironmentVariables"]["HF_HOME"] == str(cli_harness.directory / "hub")
        saved_settings = read_env(cli_harness.home)
        assert saved_settings["HF_ENDPOINT"] == cli_harness.model.url
        assert saved_settings["HF_TOKEN"] == "hf_hunter2"

        unset_key(cli_harness.home / ".env", "PINYON_MODEL_URL")  # Without it, the service downloads from the hub.
        await cli_harness.start_daemon("--service", PINYON_MODEL_URL=None, PINYON_MODEL="some/model", HF_HOME="hub")
        request = await proxy_requests.get()
        assert f"{cli_harness.model.url}/api/models/some/model" in request
        assert "Proxy-Authorization" in request
