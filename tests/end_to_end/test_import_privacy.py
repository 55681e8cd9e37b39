"""An import stores no API key, and restores no erased message under any agent."""

import json

import pytest

from tests.harness.app import find_files_containing
from tests.harness.history_import import build_chatgpt_conversation, import_history, list_stored_messages

API_KEY = "sk-proj-" + "Zq7x" * 8


def write_export(directory, name, content):
    path = directory / name
    path.write_text(json.dumps(content))
    return path


def build_telegram_chat(*texts):
    sender = {"type": "message", "from": "Bob", "from_id": "user99"}
    dates = {"date": "2024-05-01T10:00:00", "date_unixtime": "1714557600"}
    edit_dates = {"edited": "2024-05-01T11:00:00", "edited_unixtime": "1714561200"}
    messages = [sender | dates | edit_dates | {"id": index, "text": text} for index, text in enumerate(texts, 1)]
    return {"name": "Bob", "type": "personal_chat", "id": 99, "messages": messages}


async def forget_query(harness, query):
    confirmation = await harness.run_command(f"/forget about {query}")
    assert "Forgotten" in (await harness.press_button(confirmation, "Forget these")).text


@pytest.mark.parametrize("program", ["chatgpt", "claude", "telegram"])
async def test_import_redacts_api_key_in_export(harness, tmp_path, program):
    text = f"Use {API_KEY} for the boat"
    export_directory = tmp_path / "export"
    export_directory.mkdir()
    if program == "chatgpt":
        write_export(export_directory, "conversations.json", [build_chatgpt_conversation("a", text, text, text)])
    elif program == "claude":
        created_at = "2024-05-01T10:00:00Z"
        attachment = {"file_name": f"{API_KEY}.txt", "extracted_content": text}
        message = {"uuid": "m", "sender": "human", "text": text, "created_at": created_at, "attachments": [attachment]}
        conversation = {"uuid": "a", "name": text, "created_at": created_at, "chat_messages": [message]}
        write_export(export_directory, "conversations.json", [conversation])
        write_export(export_directory, "projects.json", [{"name": "Boat", "prompt_template": text}])
    else:
        write_export(export_directory, "result.json", build_telegram_chat(text))
    report = await import_history(harness.app, export_directory)
    assert "keys and tokens" in report
    assert "Use [key removed] for the boat" in [message.text for message in list_stored_messages(harness.app)]
    assert find_files_containing(harness.home, API_KEY.lower()) == []


async def test_import_for_another_agent_skips_erased_message_answer_and_title(harness, tmp_path):
    texts = ["We moor at Zelphine.", "Noted.", "Where do we moor?", "At Zelphine.", "I like oolong.", "Good."]
    path = write_export(tmp_path, "conversations.json", [build_chatgpt_conversation("a", "Zelphine", *texts)])
    await import_history(harness.app, path)
    await forget_query(harness, "zelphine")
    report = await import_history(harness.app, path, agent="coder")
    assert "has erased: 3" in report
    assert find_files_containing(harness.home, "zelphine") == []
    coder_texts = [message.text for message in list_stored_messages(harness.app) if message.agent == "coder"]
    assert coder_texts == ["Where do we moor?", "I like oolong.", "Good."]


@pytest.mark.parametrize("agent", ["assistant", "coder"])
async def test_reimport_skips_erased_telegram_message_with_edit_date(harness, tmp_path, agent):
    path = write_export(tmp_path, "result.json", build_telegram_chat("We moor at Zelphine.", "I like oolong."))
    await import_history(harness.app, path)
    await forget_query(harness, "zelphine")
    assert "has erased: 1" in await import_history(harness.app, path, agent=agent)
    assert find_files_containing(harness.home, "zelphine") == []


async def test_forget_exchange_erases_copy_imported_for_another_agent(harness, tmp_path):
    conversation = build_chatgpt_conversation("a", "Boat", "I like oolong.", "Good.", "We moor at Zelphine.", "Noted.")
    path = write_export(tmp_path, "conversations.json", [conversation])
    await import_history(harness.app, path)
    await harness.press_button(await harness.run_command("/conversations"), "1. Boat")
    await import_history(harness.app, path, agent="coder")
    await harness.press_button(await harness.run_command("/forget exchange"), "Forget exchange")
    assert find_files_containing(harness.home, "zelphine") == []
    assert [message.text for message in list_stored_messages(harness.app)].count("I like oolong.") == 2
