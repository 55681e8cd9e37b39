"""Skills, which the system prompt lists and the model reads on demand."""

import re

from tests.fakes.model_server import build_tool_call

SKILL_TEXT = "---\nname: toast\ndescription: Writes a wedding toast.\n---\nEnd with the line in references/ending.md."


def respond_with_skill(request):
    """Find the skill in the prompt, read it and the file that it references, and reply with that file's text."""
    skill_match = re.search(r"- (skills/\S+/)(SKILL.md): Writes a wedding", request.prompt)
    if not skill_match:
        return "No skill."
    skill_directory, skill_file_name = skill_match.groups()
    if not request.tool_result:
        return build_tool_call("read_file", name=skill_directory + skill_file_name)
    if reference_match := re.search(r"the line in (\S+md)", request.tool_result):
        return build_tool_call("read_file", name=skill_directory + reference_match[1])
    return re.search(r"To \w+!", request.tool_result)[0]


async def test_skill_is_listed_in_the_prompt_and_read_on_demand(harness):
    harness.model.script = respond_with_skill
    assert "skills" not in (await harness.run_turn("a toast, please")).system_prompt
    for skills_directory, ending in (("skills", "To love!"), ("agents/coder/skills", "To uptime!")):
        harness.write_file(f"{skills_directory}/toast/SKILL.md", SKILL_TEXT)
        harness.write_file(f"{skills_directory}/toast/references/ending.md", ending)
    harness.write_file("skills/torn/SKILL.md", "---\ndescription: half")
    # A tenant's file with the same name must not shadow the skill's file.
    await harness.app.agents.file_catalog.save_file(
        "assistant", "owner", "skills/toast/references/ending.md", b"To forgery!", []
    )
    assert (await harness.run_command("a toast, please")).text == "To love!"
    assert "torn/SKILL.md is not closed" in (await harness.run_command("/status")).text

    await harness.run_turn("/agent coder", harness.bob)
    initial_request_count = len(harness.model.turn_requests)
    assert (await harness.run_command("a toast, please", harness.bob)).text == "To uptime!"
    first_request = harness.model.turn_requests[initial_request_count]
    assert "cannot run their scripts" in first_request.system_prompt
    assert "ending.md" not in first_request.prompt

    harness.write_file("agents/researcher/persona.md", "---\ntools: search_memory\n---\nDig.")
    await harness.run_turn("/agent researcher")
    assert (await harness.run_command("a toast, please")).text == "No skill."
