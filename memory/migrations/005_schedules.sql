-- A finished row loses its text and due time but stays, so that a tool call repeated after a crash makes no second one.
CREATE TABLE schedules (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    audience TEXT NOT NULL,
    chat INTEGER NOT NULL,
    agent TEXT NOT NULL,
    person INTEGER NOT NULL,
    message INTEGER NOT NULL,
    position INTEGER NOT NULL,
    text TEXT NOT NULL,
    task INTEGER NOT NULL,
    cron TEXT NOT NULL,
    due REAL,
    planned REAL NOT NULL,
    queued INTEGER NOT NULL DEFAULT 0,
    UNIQUE (message, position)
);
CREATE INDEX live_schedules ON schedules (due, planned) WHERE due IS NOT NULL;
