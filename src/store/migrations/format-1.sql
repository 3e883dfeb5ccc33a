-- Format 1. JSON columns hold the structures named beside them.

-- watch::SourceState
CREATE TABLE sources (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
-- source::Position
CREATE TABLE files (source TEXT, path TEXT, value TEXT NOT NULL, PRIMARY KEY (source, path)) WITHOUT ROWID;
-- diagnose::Memory
CREATE TABLE memories (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
-- enrich::Kept
CREATE TABLE subscriptions (name TEXT PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE runs (
    name TEXT PRIMARY KEY,
    idle_since INTEGER, -- NULL while the job is live
    value TEXT NOT NULL -- track::Run
);
CREATE INDEX runs_by_age ON runs (idle_since);

CREATE TABLE events (
    seq INTEGER PRIMARY KEY,
    family TEXT NOT NULL, -- the job's id, or its array's
    id TEXT NOT NULL,
    thread TEXT NOT NULL,
    is_ending INTEGER NOT NULL,
    stored INTEGER NOT NULL,
    verdicts TEXT NOT NULL, -- [rule::Verdict]
    body TEXT NOT NULL, -- job::Event
    UNIQUE (family, id)
);
CREATE INDEX events_by_age ON events (stored);

CREATE TABLE destinations (
    seq INTEGER PRIMARY KEY,
    address TEXT NOT NULL UNIQUE,
    target TEXT NOT NULL,
    not_before INTEGER, -- the service's own Retry-After
    throttled_at INTEGER, -- when it said so: if the clock is set back past this, the wait is void
    paused_at INTEGER,
    paused_why TEXT,
    untold INTEGER -- the message that found it dead, until its owner has been told
);
CREATE INDEX destinations_untold ON destinations (untold) WHERE untold IS NOT NULL;

-- One send. Events join a message while it is open; from then on its members and its id are fixed.
CREATE TABLE messages (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    destination INTEGER NOT NULL,
    notifier TEXT NOT NULL,
    defined_by TEXT, -- the user whose file holds the notifier
    owner TEXT, -- set while all its events are this user's, and go where they chose
    is_for_program INTEGER NOT NULL,
    form TEXT NOT NULL CHECK (form IN ('single', 'summary', 'array', 'array-end', 'digest')),
    fold TEXT, -- what may still join it
    thread TEXT,
    state TEXT NOT NULL CHECK (state IN ('open', 'queued', 'sent', 'failed')),
    created INTEGER NOT NULL,
    due INTEGER NOT NULL,
    deadline INTEGER, -- an array's summary goes then, finished or not
    horizon INTEGER, -- the last event that an array's summary counts
    attempts INTEGER NOT NULL DEFAULT 0,
    failing_since INTEGER,
    error TEXT, -- for a sent one, what was done in place of sending it, if anything
    finished INTEGER
);
CREATE INDEX messages_unsent ON messages (state, due) WHERE state <> 'sent';
CREATE INDEX messages_by_fold ON messages (fold, destination) WHERE fold IS NOT NULL;

-- Its key is the promise that a destination hears of an event once, and once more in a digest.
CREATE TABLE outbox (
    event INTEGER,
    destination INTEGER,
    is_digest INTEGER,
    message INTEGER NOT NULL,
    is_private INTEGER NOT NULL,
    is_owners INTEGER NOT NULL,
    PRIMARY KEY (event, destination, is_digest)
) WITHOUT ROWID;
CREATE INDEX outbox_by_message ON outbox (message);

-- deliver::fold::Gate
CREATE TABLE gates (
    destination INTEGER,
    name TEXT,
    first INTEGER NOT NULL,
    last INTEGER NOT NULL,
    count INTEGER NOT NULL,
    due INTEGER NOT NULL,
    PRIMARY KEY (destination, name)
) WITHOUT ROWID;

-- What a job's later messages need to join its first one's thread.
CREATE TABLE threads (destination INTEGER, thread TEXT, root TEXT NOT NULL, touched INTEGER NOT NULL, PRIMARY KEY (destination, thread)) WITHOUT ROWID;
