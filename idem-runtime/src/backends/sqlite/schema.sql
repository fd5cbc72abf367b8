CREATE TABLE IF NOT EXISTS idem_records (
    key           TEXT NOT NULL PRIMARY KEY,
    owner         BLOB NOT NULL,
    -- Times are in milliseconds since 1970. This one is null once the record is completed.
    lease_ends_at INTEGER,
    expires_at    INTEGER NOT NULL,
    data          BLOB NOT NULL,
    -- Null for a record in progress that nobody need act on.
    due_at        INTEGER DEFAULT 9223372036854775807,
    -- Whose resumer is to look at the record, once `due_at` has come and the lease has ended.
    queue         INTEGER
);
CREATE INDEX IF NOT EXISTS idem_records_expiry ON idem_records (expires_at);
CREATE INDEX IF NOT EXISTS idem_records_running ON idem_records (lease_ends_at) WHERE lease_ends_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS idem_records_open ON idem_records (key) WHERE lease_ends_at IS NOT NULL AND due_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS idem_records_due ON idem_records (queue, max(due_at, lease_ends_at))
    WHERE lease_ends_at IS NOT NULL AND queue IS NOT NULL;

-- The steps of each record in progress. Triggers work on every connection, which a foreign key does not.
CREATE TABLE IF NOT EXISTS idem_steps (
    key   TEXT NOT NULL,
    place INTEGER NOT NULL,
    data  BLOB NOT NULL,
    PRIMARY KEY (key, place)
);
CREATE TRIGGER IF NOT EXISTS idem_records_deleted AFTER DELETE ON idem_records WHEN old.lease_ends_at IS NOT NULL
    BEGIN DELETE FROM idem_steps WHERE key = old.key; END;
CREATE TRIGGER IF NOT EXISTS idem_records_completed AFTER UPDATE OF data ON idem_records WHEN new.lease_ends_at IS NULL
    BEGIN DELETE FROM idem_steps WHERE key = old.key; END;
