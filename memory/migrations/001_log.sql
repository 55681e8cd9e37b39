CREATE TABLE state (key TEXT PRIMARY KEY, value JSON_TEXT NOT NULL);

-- A place where people write: one topic of one chat, through one door (a bot's id, or "terminal").
CREATE TABLE chats (
    id INTEGER PRIMARY KEY,
    door TEXT NOT NULL,
    address INTEGER NOT NULL,
    topic INTEGER NOT NULL,
    audience TEXT NOT NULL,
    agent TEXT NOT NULL DEFAULT '',
    UNIQUE (door, address, topic)
);

-- A head of the prompt and the place where the history starts. Only /forget changes a row.
CREATE TABLE windows (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    conversation INTEGER NOT NULL,
    after INTEGER NOT NULL,
    covers INTEGER NOT NULL,
    persona TEXT NOT NULL,
    standing TEXT NOT NULL,
    summary TEXT NOT NULL,
    compactions INTEGER NOT NULL,
    strategy TEXT NOT NULL
);
CREATE INDEX windows_by_conversation ON windows (conversation);

CREATE TABLE conversations (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    audience TEXT NOT NULL,
    agent TEXT NOT NULL,
    chat INTEGER NOT NULL,
    active INTEGER NOT NULL DEFAULT 0,
    head INTEGER NOT NULL DEFAULT 0,
    window INTEGER NOT NULL DEFAULT 0,
    next_window INTEGER NOT NULL DEFAULT 0,
    thinking INTEGER,
    warned INTEGER NOT NULL DEFAULT 0,
    compaction_asked INTEGER NOT NULL DEFAULT 0,
    crashes INTEGER NOT NULL DEFAULT 0,
    summary_digest TEXT NOT NULL DEFAULT '',
    main INTEGER NOT NULL DEFAULT 0,
    branch INTEGER NOT NULL DEFAULT 0,
    origin TEXT
);
CREATE UNIQUE INDEX active_conversations ON conversations (chat, agent) WHERE active;
CREATE UNIQUE INDEX conversations_by_origin ON conversations (audience, agent, origin);

-- A tree: each message points to the one before, which always has a lower id. 0 is no message.
CREATE TABLE messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    parent INTEGER NOT NULL,
    conversation INTEGER NOT NULL,
    audience TEXT NOT NULL,
    agent TEXT NOT NULL,
    role TEXT NOT NULL,
    text TEXT NOT NULL,
    created REAL NOT NULL,
    speaker TEXT NOT NULL DEFAULT '',
    source_id TEXT NOT NULL DEFAULT '',
    context TEXT NOT NULL DEFAULT '',
    corrects INTEGER NOT NULL DEFAULT 0,
    details JSON_TEXT NOT NULL DEFAULT '{}',
    searchable INTEGER NOT NULL DEFAULT 1,
    abandoned INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX messages_by_conversation ON messages (conversation);
CREATE INDEX messages_by_parent ON messages (parent);
CREATE INDEX messages_by_source ON messages (conversation, source_id) WHERE source_id != '';
CREATE INDEX messages_by_time ON messages (audience, agent, created);
CREATE INDEX corrections ON messages (corrects) WHERE corrects != 0;
CREATE INDEX notes_and_memos ON messages (audience) WHERE role IN ('note', 'memo');
CREATE INDEX abandoned_messages ON messages (audience) WHERE abandoned;

-- Which message of the log a message in a chat shows.
CREATE TABLE links (
    chat INTEGER NOT NULL,
    source_id TEXT NOT NULL,
    message INTEGER NOT NULL,
    PRIMARY KEY (chat, source_id, message)
) WITHOUT ROWID;
CREATE INDEX links_by_message ON links (message);

CREATE TABLE checkpoints (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    audience TEXT NOT NULL,
    conversation INTEGER NOT NULL,
    head INTEGER NOT NULL,
    window INTEGER NOT NULL,
    thinking INTEGER,
    label TEXT NOT NULL,
    created REAL NOT NULL,
    note INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX checkpoints_by_conversation ON checkpoints (conversation);

-- Lines added to the wiki, so that Undo and /forget can find them again.
CREATE TABLE notes (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    audience TEXT NOT NULL,
    agent TEXT NOT NULL,
    page TEXT NOT NULL,
    line TEXT NOT NULL,
    message INTEGER NOT NULL
);

-- A finished row keeps only its key, which recognises an update that is delivered again.
CREATE TABLE inbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    key TEXT UNIQUE,
    chat INTEGER NOT NULL,
    incoming JSON_TEXT,
    received REAL NOT NULL,
    conversations JSON_TEXT,
    crashes INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX open_inbox ON inbox (chat) WHERE incoming IS NOT NULL;

-- A row leaves once its last piece is sent.
CREATE TABLE outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    chat INTEGER NOT NULL,
    text TEXT NOT NULL,
    markdown INTEGER NOT NULL,
    buttons JSON_TEXT NOT NULL,
    filename TEXT NOT NULL,
    reply_to TEXT NOT NULL,
    message INTEGER NOT NULL,
    pieces_sent INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX outbox_by_chat ON outbox (chat);

-- What a chain of agents has spent. Its id is that of the inbox row that began it.
CREATE TABLE chains (
    id INTEGER PRIMARY KEY,
    hops INTEGER NOT NULL DEFAULT 0,
    tokens INTEGER NOT NULL DEFAULT 0,
    seconds REAL NOT NULL DEFAULT 0
);

-- A tool call that has no result yet: "asked", "approved", "declined" or "started".
CREATE TABLE calls (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    message INTEGER NOT NULL,
    position INTEGER NOT NULL,
    chat INTEGER NOT NULL,
    person INTEGER NOT NULL,
    state TEXT NOT NULL,
    created REAL NOT NULL,
    UNIQUE (message, position)
);
