import pytest

from agents.prompts.tokens import approximate_tokens
from agents.skills import SkillRegistry


def write_file(directory, content, file_name="SKILL.md"):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / file_name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize(
    "text",
    [
        "---\nname: other\ndescription: 'Use when: baking'\nmetadata: {a: 1}\nallowed-tools: Bash(git:*)\n---\nKnead.",
        "\ufeff\r\n---\r\nDescription: >\r\n  Use when:\r\n  baking\r\n--- \r\nKnead.\r\n",
        "---\ndescription: Use when:\n  baking\nargument-hint: [a] [b]\n---\nKnead.",
        "---\ndescription: Use when: baking\n---",
        "---\n---\n# Use when: baking",
        "# Use when: baking",
    ],
)
def test_registry_parses_description_from_common_file_formats(home, text):
    write_file(home.get_skills_directory() / "bread", text, "skill.md")
    registry = SkillRegistry(home)

    assert registry.render_listing("chef", 99).endswith("\n- skills/bread/SKILL.md: Use when: baking")
    assert registry.list_errors() == []


def test_registry_reports_invalid_skills_and_lists_valid_ones(home, tmp_path_factory):
    invalid_contents = {
        "empty": "",
        "unclosed": "---\ndescription: x",
        "rtf": "{\\rtf1 x}",
        "utf16": "Knead".encode("utf-16-le"),
    }
    for name, content in invalid_contents.items():
        write_file(home.get_skills_directory("chef") / name, content)
    write_file(home.agents_directory / "chef", "Cook.", "persona.md")
    shared_directory = home.get_skills_directory()
    write_file(shared_directory / "misnamed", "Knead.", "SKILL.md.txt")
    write_file(shared_directory, "Loose.")
    write_file(shared_directory / "pack-main/skills/deep", "Deep.")
    write_file(shared_directory / "manual", "---\ndisable-model-invocation: true\n---\nOnly when asked.")
    link_target = tmp_path_factory.mktemp("installed")
    write_file(link_target, "Linked.")
    (shared_directory / "linked").symlink_to(link_target)
    registry = SkillRegistry(home)

    errors = registry.list_errors()

    assert len(errors) == 6
    for name in (*invalid_contents, "misnamed", "SKILL.md"):
        assert f"skills/{name}" in str(errors)
    assert registry.render_listing("chef", 99).splitlines()[1:] == [
        "- skills/linked/SKILL.md: Linked.",
        "- skills/deep/SKILL.md: Deep.",
    ]
    assert "skills/manual/" in dict(registry.list_directories("chef"))


@pytest.mark.parametrize("max_tokens", [0, 100, 600, 2000, 9000])
def test_listing_fits_token_limit_and_counts_omitted_skills(home, max_tokens):
    text = f"---\ndescription: {'Bakes good bread. ' * 50}\n---\nKnead."
    for index in range(40):
        write_file(home.get_skills_directory() / f"s{index}", text)

    lines = SkillRegistry(home).render_listing("chef", max_tokens).splitlines()[1:]

    skill_lines = [line for line in lines if "SKILL.md" in line]
    assert sum(map(approximate_tokens, skill_lines)) <= max_tokens
    if max_tokens >= 600:
        assert len(skill_lines) == 40
    else:
        assert f"and {40 - len(skill_lines)} more" in lines[-1]
    assert ("Bakes" in lines[0]) == (max_tokens >= 2000)
