"""Helpers that upload files to an `AppHarness` and make its model call tools."""

import io
import zipfile


def build_zip(files):
    """Return the bytes of a ZIP archive of `files`, which maps names to contents."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


async def upload_document(harness, name, data, caption, user=None):
    (user or harness.ann).send_document(name, data, caption=caption)
    await harness.wait_until_idle()


async def run_tool_calls(harness, *calls, user_text="go on", user=None):
    """Make the model issue `calls` in one turn, and return their results."""
    harness.model.script = lambda request: "Done." if request.tool_result else list(calls)
    last_request = await harness.run_turn(user_text, user)
    return last_request.texts[-len(calls) :]
