"""SQL queries over uploaded tables."""

import re

import psutil

from tests.fakes.model_server import build_tool_call
from tests.harness.app import find_files_containing

AMOUNTS_IN_CENTS = [index * 3719 % 90_000 + 1 for index in range(150)]
CSV_ROWS = [
    f"{index % 28 + 1}.03.2024;Quillfeather {index};{cents // 100},{cents % 100:02} €"
    for index, cents in enumerate(AMOUNTS_IN_CENTS)
]
EXPECTED_TOTAL = f"{sum(AMOUNTS_IN_CENTS) / 100:.15g}"
TOTAL_ROW = f"Total;;{EXPECTED_TOTAL.replace('.', ',')} €"
EXPENSES_CSV = "\n".join(["Spending in March", "", "Date;Shop;Amount", *CSV_ROWS, TOTAL_ROW])


def respond_with_column_sum(request):
    """Query the file, table and numeric column that the prompt describes, and reply with the tool's result."""
    if request.tool_result:
        return "It is " + request.tool_result.splitlines()[2]
    file_name, table, column = re.search(r'from="([^"]+)">\ntable (\w+) .*("\w+") number', request.prompt).groups()
    return build_tool_call("query_table", file=file_name, sql=f"SELECT SUM({column}) FROM {table}")


def build_tool_call_script(tool_call):
    """Return a script that makes `tool_call` in response to a message that contains "Look"."""
    return lambda request: "Done." if request.tool_result or "Look" not in request.user_text else tool_call


def list_pool_worker_pids():
    return {process.pid for process in psutil.Process().children() if "runtime.process_pool" in process.cmdline()}


async def test_query_table_sums_every_row_except_the_total_row(backend_harness):
    backend_harness.write_file("agents/assistant/persona.md", "---\ntools: query_table\nwindow: 4096\n---\nHelp.")
    backend_harness.model.script = respond_with_column_sum
    harness = await backend_harness.start()
    harness.ann.send_document("expenses.csv", EXPENSES_CSV.encode(), caption="Total of the Amount column?")
    await harness.wait_until_idle()
    assert harness.ann.received_texts[-1].startswith(f"It is {EXPECTED_TOTAL}")

    first_request, second_request = harness.model.turn_requests
    assert "table t (150 rows)" in first_request.prompt
    assert "Left out as a total: row 154" in second_request.tool_result
    chunk_labels = re.findall(r'from="expenses.csv, rows? [^"]*"', first_request.prompt)
    assert chunk_labels
    assert all("a sample" in label for label in chunk_labels)


async def test_table_is_private_to_its_tenant_and_erased_by_forget(harness):
    query_call = build_tool_call("query_table", file="expenses.csv", sql="SELECT Shop FROM t LIMIT 1")
    harness.model.script = build_tool_call_script(query_call)
    upload_message = harness.ann.send_document("expenses.csv", EXPENSES_CSV.encode(), caption="Keep this")
    await harness.wait_until_idle()
    await harness.run_command("/new")
    assert "Quillfeather 0" in (await harness.run_turn("Look")).tool_result
    assert "There is no file" in (await harness.run_turn("Look", harness.bob)).tool_result
    for tool_call, expected_text in (
        (build_tool_call("list_files"), "columns: Date, Shop, Amount)"),
        (build_tool_call("read_file", name="expenses.csv", lines="1-9"), "a sample"),
    ):
        harness.model.script = build_tool_call_script(tool_call)
        assert expected_text in (await harness.run_turn("Look")).tool_result

    initial_worker_pids = list_pool_worker_pids()
    confirmation = await harness.run_command("/forget exchange", reply_to=upload_message)
    await harness.press_button(confirmation, "Forget exchange")
    assert initial_worker_pids - list_pool_worker_pids(), "the worker that has the table in memory must exit"
    assert not find_files_containing(harness.home, "quillfeather")
    harness.model.script = build_tool_call_script(query_call)
    assert "There is no file" in (await harness.run_turn("Look again")).tool_result
