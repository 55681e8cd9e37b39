-- Those admitted from chat. The settings allow others.
CREATE TABLE people (id INTEGER PRIMARY KEY, name TEXT NOT NULL);

CREATE TABLE invitations (
    digest TEXT PRIMARY KEY,
    as_owner INTEGER NOT NULL,
    expires REAL NOT NULL,
    guesses INTEGER NOT NULL DEFAULT 0
);

-- A group that became a supergroup has two rows with one audience.
CREATE TABLE groups (address INTEGER PRIMARY KEY, audience TEXT NOT NULL, opened_by INTEGER NOT NULL);
