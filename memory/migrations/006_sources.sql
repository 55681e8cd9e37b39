-- What was made from what. `kind` names the table of the row; the relations are described in memory/sources.py.
CREATE TABLE sources (
    kind TEXT NOT NULL,
    id INTEGER NOT NULL,
    source_kind TEXT NOT NULL,
    source INTEGER NOT NULL,
    relation TEXT NOT NULL,
    PRIMARY KEY (kind, id, source_kind, source)
) WITHOUT ROWID;
CREATE INDEX sources_by_source ON sources (source_kind, source) WHERE source != 0;

CREATE TRIGGER sent AFTER DELETE ON outbox BEGIN DELETE FROM sources WHERE kind = 'outbox' AND id = old.id; END;
CREATE TRIGGER finished AFTER UPDATE OF incoming ON inbox WHEN new.incoming IS NULL
    BEGIN DELETE FROM sources WHERE kind = 'inbox' AND id = old.id; END;

-- A file that was sent in chat is known by its contents, since a name can pass to another file.
CREATE TABLE files (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    audience TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    UNIQUE (audience, fingerprint)
);

-- The rest fills the record for older rows. Where it cannot know, it errs towards erasing.

-- Answers and tool rounds come from the nearest question above them, and may have had any earlier message in sight.
WITH RECURSIVE turn (message, role, question) AS (
    SELECT id, role, id FROM messages WHERE role = 'user' AND NOT coalesce(json_extract(details, '$.overheard'), 0)
    UNION ALL
    SELECT id, messages.role, question FROM turn JOIN messages ON parent = message
    WHERE messages.role != 'user' OR json_extract(details, '$.overheard')
)
INSERT INTO sources SELECT 'messages', message, 'messages', question, 'made from' FROM turn
WHERE role IN ('assistant', 'tool') ORDER BY message;
INSERT INTO sources SELECT 'messages', id, 'messages', 0, iif(role = 'tool', 'quotes', 'saw') FROM messages
WHERE role IN ('assistant', 'memo') OR (role = 'tool' AND speaker IN ('search_memory', 'read_memory'));

-- Edits, and the copies that other agents of a group heard or that /retry made, go together.
INSERT OR IGNORE INTO sources SELECT 'messages', id, 'messages', corrects, 'made from' FROM messages WHERE corrects;
INSERT OR IGNORE INTO sources SELECT 'messages', corrects, 'messages', id, 'made from' FROM messages WHERE corrects;
CREATE TEMP TABLE copies AS SELECT id, min(id) OVER (PARTITION BY audience, created, speaker, text) AS first
FROM messages WHERE role = 'user' AND json_extract(details, '$.copy_of') IS NULL
AND (audience LIKE 'group%' OR json_extract(details, '$.overheard'));
INSERT OR IGNORE INTO sources SELECT 'messages', id, 'messages', first, 'made from' FROM copies WHERE id != first;
INSERT OR IGNORE INTO sources SELECT 'messages', first, 'messages', id, 'made from' FROM copies WHERE id != first;
DROP TABLE copies;

-- Relays, questions between agents, their results and scheduled runs; and replies that quote a message.
INSERT OR IGNORE INTO sources SELECT 'messages', id, 'messages', json_extract(details, '$.copy_of'), 'made from'
FROM messages WHERE json_extract(details, '$.copy_of');
INSERT OR IGNORE INTO sources SELECT 'messages', messages.id, 'messages', value, 'quotes'
FROM messages, json_each(details, '$.quotes');
UPDATE messages SET details = json_set(json_remove(details, '$.copy_of'), '$.generated', json('true'))
WHERE json_extract(details, '$.copy_of');
UPDATE messages SET details = json_set(json_remove(details, '$.quotes'), '$.quote_length', length(context))
WHERE json_type(details, '$.quotes') IS NOT NULL OR context GLOB 'In reply to *' OR context GLOB 'Quoting *';

INSERT INTO sources SELECT 'notes', id, 'messages', message, 'made from' FROM notes WHERE message;
INSERT INTO sources SELECT 'schedules', id, 'messages', message, 'made from' FROM schedules;

CREATE TEMP TABLE sent_files AS SELECT messages.id AS message, audience, fingerprint(value) AS fingerprint
FROM messages, json_each(details, '$.files');
INSERT OR IGNORE INTO files (audience, fingerprint) SELECT audience, fingerprint FROM sent_files WHERE fingerprint != '';
INSERT OR IGNORE INTO sources SELECT 'files', id, 'messages', message, 'made from'
FROM sent_files JOIN files USING (audience, fingerprint);
DROP TABLE sent_files;

INSERT INTO sources SELECT 'inbox', id, 'messages', json_extract(incoming, '$.copy_of'), 'made from' FROM inbox
WHERE json_extract(incoming, '$.copy_of');
INSERT OR IGNORE INTO sources SELECT 'inbox', inbox.id, 'messages', message, 'made from'
FROM inbox JOIN links ON links.chat = inbox.chat AND source_id = json_extract(incoming, '$.source_id')
WHERE conversations IS NOT NULL;
UPDATE inbox SET incoming = json_remove(incoming, '$.copy_of') WHERE incoming IS NOT NULL;

INSERT INTO sources SELECT 'outbox', id, 'messages', message, 'made from' FROM outbox
WHERE message OR text NOT GLOB 'Reminder*';
INSERT OR IGNORE INTO sources SELECT 'outbox', outbox.id, 'schedules', schedules.id, 'made from'
FROM outbox JOIN schedules ON NOT task AND queued = outbox.id;

-- An open /forget offer named no words, but has another form now.
DELETE FROM state WHERE key GLOB 'forget *';
