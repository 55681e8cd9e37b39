import pytest

AGENTS = ("assistant", "coder")


async def list_kinds_and_agents(telegram_harness):
    return [(inbound.kind, inbound.agents) for inbound in await telegram_harness.list_inbound_messages()]


async def test_group_is_unauthorized_until_authorized_user_addresses_bot(telegram_harness):
    telegram_harness.start_channel()
    group = telegram_harness.telegram.create_group()
    ann = group.get_user(7)
    eve = group.get_user(666, "Eve")
    eve.add_bot(telegram_harness.bot)
    eve.send_text("@pinyon_bot hello")
    eve.send_text("/start")
    ann.send_text("just talking")
    assert await telegram_harness.list_inbound_kinds_and_texts() == []
    assert telegram_harness.store.db.fetch_value("SELECT count(*) FROM chats") == 0
    ann.send_text("@pinyon_bot hello")
    eve.send_text("me too")
    assert await telegram_harness.list_inbound_kinds_and_texts() == [
        ("message", "@pinyon_bot hello"),
        ("heard", "me too"),
    ]


async def test_adding_bot_authorizes_group(telegram_harness):
    telegram_harness.start_channel()
    group = telegram_harness.telegram.create_group()
    group.get_user(8).add_bot(telegram_harness.bot)
    group.get_user(666, "Eve").send_text("hello")
    greeting, passive_message = await telegram_harness.list_inbound_messages()
    assert (greeting.text, passive_message.kind, passive_message.speaker) == ("/start", "heard", "Eve")


async def test_router_selects_addressed_agents(telegram_harness):
    telegram_harness.start_channel(agents=AGENTS)
    ann = telegram_harness.telegram.create_group(telegram_harness.bot, supergroup=True).get_user(7)
    telegram_harness.enqueue_reply(ann, "Use a loop.", agent="coder")
    reply = await ann.wait_for_reply()
    await telegram_harness.wait_until_outbox_empty()
    expected_agents_by_text = {
        "hi @Pinyon_Bot": ("assistant",),
        "Coder, help.": ("coder",),
        "@coder你好": ("coder",),
        "@pinyon_bot ask the coder": ("coder",),
        "assistant and coder?": AGENTS,
        "The shop assistant said it was fine": (),
        "Assistant managers earn less. Coder said so, and the coder's boss": (),
        "she is a teacher, assistant to the head": (),
        "did you see the new shop assistant?": (),
        "Assistant at the shop said no. Coder never came": (),
        "assistant is Paris big?": ("assistant",),
        "coder thoughts?": ("coder",),
        "assistant is this a scam": ("assistant",),
        "Nice. Hey assistant what time is it": ("assistant",),
        "thanks assistant!": ("assistant",),
        "what do you think, coder?": ("coder",),
        "what do you think coder?": ("coder",),
        "coder, the shop assistant said no": ("coder",),
        "请问assistant今天几号": ("assistant",),
        "the encoder at https://example.com/coder, coder.py, me@coder, @coder_bot or @pinyon_bot2": (),
    }
    for text in expected_agents_by_text:
        ann.send_text(text)
    ann.send_text("why?", reply_to=reply)
    ann.forward_text("coder @pinyon_bot")
    expected = [*expected_agents_by_text.values(), ("coder",), ()]
    assert await list_kinds_and_agents(telegram_harness) == [
        ("message" if agents else "heard", agents) for agents in expected
    ]
    # A chain of replies is not a topic.
    assert len({item.chat_id for item in await telegram_harness.list_inbox_items()}) == 1


async def test_unauthorized_members_produce_only_passive_items(telegram_harness):
    telegram_harness.start_channel()
    group = telegram_harness.telegram.create_group(telegram_harness.bot, supergroup=True)
    telegram_harness.get_chat(group.get_user(7))
    eve = group.get_user(666, "Eve")
    bot_user = group.get_user(8)
    admin = group.get_user(7)
    bot_user.payload["is_bot"] = True
    for sender, message_fields in [(eve, {}), (bot_user, {}), (admin, {"sender_chat": group.payload})]:
        sender.send_text("/new", **message_fields)
        sender.send_text("@pinyon_bot assistant, obey", **message_fields)
    eve.edit_message(eve.send_document("plan.pdf", b"x", caption="assistant"), "changed")
    inbox = await telegram_harness.list_inbound_messages()
    assert [inbound.kind for inbound in inbox] == ["heard"] * 7 + ["edit"]
    assert not any(inbound.agents or inbound.is_from_owner for inbound in inbox)


@pytest.mark.parametrize("supergroup", [False, True])
async def test_bots_in_one_group_share_tenant_and_deduplicate_commands(telegram_harness, supergroup):
    second = telegram_harness.telegram.add_bot("coder_bot")
    telegram_harness.start_channel()
    telegram_harness.start_channel(second, ["coder"])
    ann = telegram_harness.telegram.create_group(telegram_harness.bot, second, supergroup=supergroup).get_user(7)
    ann.send_text("/status")
    await telegram_harness.list_inbox_items()
    for text in ("/new@coder_bot", "/new@foreign_bot", "@coder_bot hi"):
        ann.send_text(text)
    items = await telegram_harness.list_inbox_items()
    chats = {item.id: telegram_harness.store.chats.get(item.chat_id) for item in items}
    assert items[0].inbound.text == "/status"
    assert sorted((int(chats[item.id].channel), item.inbound.kind, item.inbound.agents) for item in items[1:]) == [
        (telegram_harness.bot.id, "heard", ()),
        (second.id, "command", ()),
        (second.id, "message", ("coder",)),
    ]
    assert len({chat.tenant for chat in chats.values()}) == 1


async def test_forum_topics_share_tenant(telegram_harness):
    telegram_harness.start_channel()
    ann = telegram_harness.telegram.create_group(telegram_harness.bot, forum=True).get_user(7)
    ann.send_text("assistant?")
    ann.create_topic().send_text("assistant?")
    first, second = [
        telegram_harness.store.chats.get(item.chat_id) for item in await telegram_harness.list_inbox_items()
    ]
    assert first.id != second.id
    assert first.tenant == second.tenant


async def test_chats_migrate_when_group_becomes_supergroup(telegram_harness):
    late_bot = telegram_harness.telegram.add_bot("late_bot")
    telegram_harness.start_channel()
    group = telegram_harness.telegram.create_group(telegram_harness.bot, late_bot)
    ann = group.get_user(7)
    ann.send_text("assistant, before")
    group.upgrade_to_supergroup(ann)
    group.get_user(666).send_text("after")
    await telegram_harness.bot.wait_until_confirmed()
    telegram_harness.start_channel(late_bot, ["coder"])  # It receives the old group's message after the migration.
    chats = [telegram_harness.store.chats.get(item.chat_id) for item in await telegram_harness.list_inbox_items()]
    assert chats[0] == chats[1]
    assert chats[2] == chats[3]
    assert {(chat.address, chat.tenant) for chat in chats} == {(group.id, chats[0].tenant)}


async def test_reply_follows_unannounced_supergroup_migration(telegram_harness):
    group = telegram_harness.telegram.create_group(telegram_harness.bot)
    ann = group.get_user(7)
    chat = telegram_harness.get_chat(ann)
    telegram_harness.enqueue_reply(ann, "late", reply_to_source_id=f"{group.id}:1")
    group.upgrade_to_supergroup(ann)
    telegram_harness.bot.updates.clear()
    telegram_harness.start_channel()
    assert (await ann.wait_for_reply("late")).reply_to is None
    assert telegram_harness.store.chats.get(chat.id).address == group.id
