ALTER TABLE windows ADD COLUMN profile TEXT NOT NULL DEFAULT '';
ALTER TABLE windows ADD COLUMN recent TEXT NOT NULL DEFAULT '';
ALTER TABLE outbox ADD COLUMN silent INTEGER NOT NULL DEFAULT 0;
ALTER TABLE checkpoints ADD COLUMN automatic INTEGER NOT NULL DEFAULT 0;
UPDATE checkpoints SET automatic = label IN ('window 80% full', 'before compaction', 'before restore', 'thread');

-- Every line that Pinyon has put in a profile or taken out of one. The file says what holds now.
CREATE TABLE facts (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    audience TEXT NOT NULL,
    line TEXT NOT NULL,
    message INTEGER NOT NULL,
    quote TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'current',
    successor INTEGER NOT NULL DEFAULT 0,
    notice INTEGER
);
CREATE INDEX facts_by_audience ON facts (audience);

CREATE TABLE summaries (
    conversation INTEGER PRIMARY KEY,
    title TEXT NOT NULL DEFAULT '',
    named INTEGER NOT NULL DEFAULT 0,
    text TEXT NOT NULL DEFAULT '',
    written TEXT NOT NULL DEFAULT '',
    covers INTEGER NOT NULL DEFAULT 0,
    memo INTEGER NOT NULL DEFAULT 0,
    due INTEGER NOT NULL DEFAULT 0
);
INSERT INTO summaries (conversation, text, written, covers)
SELECT conversations.id, summary, summary, covers FROM conversations JOIN windows ON windows.id = window
WHERE summary != '';
UPDATE summaries SET text = coalesce((
    SELECT json_extract(details, '$.value') FROM messages JOIN conversations ON conversations.id = messages.conversation
    WHERE conversations.id = summaries.conversation AND role = 'note' AND NOT abandoned
    AND json_extract(details, '$.part') = 'summary' AND json_extract(details, '$.window') = window
    ORDER BY messages.id DESC LIMIT 1
), text);

-- People's own words that the review has not read. `since` is 0 for the backlog, which is read when the machine is idle.
CREATE TABLE unreviewed (
    message INTEGER PRIMARY KEY,
    audience TEXT NOT NULL,
    conversation INTEGER NOT NULL,
    since REAL NOT NULL
);
CREATE INDEX fresh_unreviewed ON unreviewed (conversation, since) WHERE since != 0;
CREATE INDEX backlog ON unreviewed (audience) WHERE since = 0;

-- Older rows do not say whose words they are. One who has asked an agent something was admitted, or is the owner.
CREATE TEMP TABLE known AS SELECT DISTINCT audience, speaker FROM messages
WHERE role = 'user' AND source_id = '' AND json_extract(details, '$.overheard') IS NULL
AND json_extract(details, '$.generated') IS NULL;
UPDATE messages SET details = json_set(details, '$.secondhand', json('true'))
WHERE role = 'user' AND json_extract(details, '$.generated') IS NULL AND (
    context LIKE 'forwarded from %' OR (audience, speaker) NOT IN (SELECT audience, speaker FROM known)
    OR (source_id != '' AND speaker = '')
);
DROP TABLE known;
INSERT INTO unreviewed SELECT id, audience, conversation, 0 FROM messages
WHERE role = 'user' AND text != '' AND json_extract(details, '$.generated') IS NULL
AND json_extract(details, '$.secondhand') IS NULL;
