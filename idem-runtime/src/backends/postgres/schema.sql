CREATE TABLE IF NOT EXISTS {records} (
    key           text COLLATE "C" PRIMARY KEY,
    owner         bytea NOT NULL,
    -- Null once the record is completed.
    lease_ends_at timestamptz,
    expires_at    timestamptz NOT NULL,
    data          bytea NOT NULL
);
-- Null for a record in progress that nobody need act on.
ALTER TABLE {records} ADD COLUMN IF NOT EXISTS due_at timestamptz DEFAULT 'infinity';
-- Whose resumers look at the record from `due_at` on. Null if none does.
ALTER TABLE {records} ADD COLUMN IF NOT EXISTS queue bigint;
CREATE INDEX IF NOT EXISTS "{stem}_expiry" ON {records} (expires_at);
CREATE INDEX IF NOT EXISTS "{stem}_open" ON {records} (key) WHERE lease_ends_at IS NOT NULL AND due_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS "{stem}_due" ON {records} (queue, due_at) WHERE lease_ends_at IS NOT NULL AND queue IS NOT NULL;

-- The latest renewal of each claim that has had one.
CREATE TABLE IF NOT EXISTS {leases} (
    owner         bytea PRIMARY KEY,
    lease_ends_at timestamptz NOT NULL,
    expires_at    timestamptz NOT NULL
);
CREATE INDEX IF NOT EXISTS "{stem}_leases_expiry" ON {leases} (expires_at);

-- The steps of each record in progress. A foreign key would make SERIALIZABLE handlers fail each other.
CREATE TABLE IF NOT EXISTS {steps} (
    key   text COLLATE "C",
    place bigint,
    data  bytea NOT NULL,
    PRIMARY KEY (key, place)
);
