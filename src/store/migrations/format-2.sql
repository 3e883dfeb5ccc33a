-- Format 2. migrations/json.rs rewrites the JSON columns afterwards, so JSON paths here are those of format 1.

ALTER TABLE memories RENAME TO failure_records;
ALTER TABLE threads RENAME COLUMN touched TO updated_at;
ALTER TABLE events RENAME COLUMN verdicts TO evaluations;
ALTER TABLE events RENAME COLUMN family TO parent_id;
ALTER TABLE events RENAME COLUMN is_ending TO is_terminal;
ALTER TABLE messages RENAME COLUMN fold TO group_key;
ALTER TABLE messages RENAME COLUMN is_for_program TO is_machine_readable;
-- With seq, it orders a queue.
ALTER TABLE messages RENAME COLUMN horizon TO last_event_seq;
ALTER TABLE outbox RENAME COLUMN is_owners TO is_visible_to_owner;
ALTER TABLE gates RENAME TO rate_counters;
DROP INDEX messages_by_fold;
CREATE INDEX messages_by_group ON messages (group_key, destination) WHERE group_key IS NOT NULL;

-- The index of an array's task; -1 for a range of tasks, and NULL outside an array.
ALTER TABLE events ADD COLUMN array_task INTEGER;
UPDATE events
SET array_task = iif(body ->> '$.job.array_task_id' GLOB '*[^0-9]*', -1, body ->> '$.job.array_task_id')
WHERE instr(thread, '_') AND json_valid(body);
CREATE INDEX events_by_task ON events (parent_id, array_task) WHERE array_task IS NOT NULL;

-- Samples of earlier values, against which store/compression.rs compresses new ones. An id is never reused.
CREATE TABLE dictionaries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    table_name TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    content BLOB NOT NULL
);
ALTER TABLE runs ADD COLUMN dictionary INTEGER;
ALTER TABLE events ADD COLUMN dictionary INTEGER;
ALTER TABLE events ADD COLUMN user TEXT;
UPDATE events SET user = body ->> '$.job.user' WHERE json_valid(body);

-- Arrays whose events are exempt from pruning, because a later summary counts them.
CREATE TABLE active_arrays (parent_id TEXT PRIMARY KEY, last_event_at INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO active_arrays SELECT parent_id, max(stored) FROM events WHERE array_task IS NOT NULL GROUP BY parent_id;

-- The messages to one destination that share a backoff and a pause.
CREATE TABLE queues (
    seq INTEGER PRIMARY KEY,
    destination INTEGER NOT NULL,
    scope TEXT NOT NULL, -- config::get_queue_scope
    last_used_at INTEGER NOT NULL, -- updated at most hourly
    not_before INTEGER, -- from Retry-After, or the next probe of a paused queue
    throttled_at INTEGER, -- when not_before was set; it is ignored if the clock is set back past this
    paused_at INTEGER,
    pause_reason TEXT,
    unreported_message INTEGER, -- the message that caused the pause, until the incident is stored
    UNIQUE (destination, scope)
);
CREATE INDEX queues_unreported ON queues (unreported_message) WHERE unreported_message IS NOT NULL;

ALTER TABLE messages ADD COLUMN queue INTEGER;
-- The user whose own address the destination is, if all its events were routed there for that reason.
ALTER TABLE messages ADD COLUMN recipient_user TEXT;
-- A direct message that is sent by mail instead.
ALTER TABLE messages ADD COLUMN is_mail_fallback INTEGER NOT NULL DEFAULT 0;
ALTER TABLE messages ADD COLUMN is_warning INTEGER NOT NULL DEFAULT 0;

CREATE TEMP VIEW message_scopes AS
SELECT m.seq, m.destination, m.created, iif(d.address LIKE 'mail:%', '', coalesce(m.defined_by, '') || '/') AS scope
FROM messages m JOIN destinations d ON d.seq = m.destination;
INSERT INTO queues (destination, scope, last_used_at, not_before, throttled_at, paused_at, pause_reason, unreported_message)
SELECT d.seq, s.scope, max(s.created),
    iif(s.scope = '' AND d.paused_at IS NOT NULL, d.paused_at + 86400, d.not_before),
    iif(s.scope = '' AND d.paused_at IS NOT NULL, d.paused_at, d.throttled_at),
    d.paused_at, d.paused_why, max(iif(s.seq = d.untold, d.untold, NULL))
FROM message_scopes s JOIN destinations d ON d.seq = s.destination GROUP BY d.seq, s.scope;
UPDATE messages SET queue = (
    SELECT q.seq FROM message_scopes s JOIN queues q USING (destination, scope) WHERE s.seq = messages.seq
) WHERE state <> 'sent';
DROP VIEW message_scopes;

UPDATE messages SET last_event_seq = (SELECT min(event) FROM outbox WHERE message = messages.seq)
WHERE state <> 'sent' AND group_key IS NULL AND last_event_seq IS NULL;
UPDATE messages SET recipient_user = (SELECT nullif(target, '') FROM destinations d WHERE d.seq = messages.destination AND address LIKE 'chat:%')
WHERE state <> 'sent';
CREATE INDEX messages_by_queue ON messages (queue, last_event_seq) WHERE state = 'queued';

DROP INDEX destinations_untold;
ALTER TABLE destinations DROP COLUMN not_before;
ALTER TABLE destinations DROP COLUMN throttled_at;
ALTER TABLE destinations DROP COLUMN paused_at;
ALTER TABLE destinations DROP COLUMN paused_why;
ALTER TABLE destinations DROP COLUMN untold;

-- Events that wait for their owner's logs or subscription file before they are routed.
CREATE TABLE pending_events (id INTEGER PRIMARY KEY, value TEXT NOT NULL); -- pipeline::PendingEvent

-- Events that are routed again once their owner's subscription file can be read.
CREATE TABLE deferred_events (
    id INTEGER PRIMARY KEY,
    user TEXT NOT NULL,
    stored_at INTEGER NOT NULL,
    value TEXT NOT NULL -- pipeline::DeferredEvent
);
CREATE INDEX deferred_events_by_user ON deferred_events (user);
CREATE INDEX deferred_events_by_age ON deferred_events (stored_at);

CREATE TABLE log_writers (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID; -- inspect::WriterList

-- report::JobRecord: one row for each ended run, filled from `events` by migrations/mod.rs.
CREATE TABLE job_records (
    seq INTEGER PRIMARY KEY,
    label TEXT NOT NULL,
    run_key INTEGER NOT NULL, -- a hash that distinguishes the runs with this label
    cluster TEXT,
    user TEXT,
    account TEXT,
    partition TEXT,
    nodes TEXT,
    outcome TEXT NOT NULL,
    cause TEXT,
    is_verified INTEGER NOT NULL,
    ended_at INTEGER NOT NULL,
    task_count INTEGER NOT NULL,
    wait INTEGER,
    cpu_allocated INTEGER NOT NULL,
    cpu_used INTEGER,
    memory_allocated INTEGER NOT NULL,
    memory_used INTEGER,
    gpu_allocated INTEGER NOT NULL,
    gpu_used INTEGER,
    error INTEGER,
    stored_at INTEGER NOT NULL,
    name TEXT,
    state TEXT NOT NULL,
    run_time INTEGER,
    UNIQUE (label, run_key)
);

-- report::JobError, shared by one user's runs of one day. The id is the day's number, then a hash of the text.
CREATE TABLE job_errors (
    id INTEGER,
    owner TEXT,
    signature INTEGER NOT NULL,
    headline TEXT NOT NULL,
    undiagnosed_line TEXT,
    public_signature INTEGER NOT NULL,
    public_headline TEXT NOT NULL,
    PRIMARY KEY (id, owner)
) WITHOUT ROWID;

-- report::UsageTotals of the expired job_records. A row has either a node, or a user, account, partition and cause.
-- An absent value is ''.
CREATE TABLE daily_totals (
    day INTEGER, cluster TEXT, node TEXT, user TEXT, account TEXT, partition TEXT, cause TEXT,
    job_count INTEGER, failed_count INTEGER, cancelled_count INTEGER, requeue_count INTEGER,
    total_wait INTEGER, longest_wait INTEGER,
    waits_0 INTEGER, waits_1 INTEGER, waits_2 INTEGER, waits_3 INTEGER, waits_4 INTEGER, waits_5 INTEGER,
    cpu_allocated INTEGER, cpu_used INTEGER, cpu_unused INTEGER, cpu_lost INTEGER,
    memory_allocated INTEGER, memory_used INTEGER, memory_unused INTEGER, memory_lost INTEGER,
    gpu_allocated INTEGER, gpu_used INTEGER, gpu_unused INTEGER, gpu_lost INTEGER,
    PRIMARY KEY (day, cluster, node, user, account, partition, cause)
) WITHOUT ROWID;

-- The last successful run of each script, with its masked text.
CREATE TABLE script_runs (
    user TEXT NOT NULL,
    script TEXT NOT NULL,
    stored_at INTEGER NOT NULL,
    value BLOB NOT NULL, -- diagnose::script::ScriptRun
    dictionary INTEGER NOT NULL,
    UNIQUE (user, script)
);

-- The reruns and cancellations that users requested.
CREATE TABLE actions (
    seq INTEGER PRIMARY KEY,
    parent_id TEXT NOT NULL,
    user TEXT NOT NULL,
    stored_at INTEGER NOT NULL,
    value TEXT NOT NULL -- service::ActionRecord
);
CREATE INDEX actions_by_job ON actions (parent_id);
CREATE INDEX actions_by_user ON actions (user);
CREATE INDEX actions_by_age ON actions (stored_at);

CREATE TABLE chat_link_codes (user TEXT PRIMARY KEY, uid INTEGER, hash TEXT NOT NULL UNIQUE, expires_at INTEGER NOT NULL);
CREATE TABLE chat_links (
    server TEXT NOT NULL,
    account TEXT NOT NULL,
    team TEXT,
    user TEXT NOT NULL,
    uid INTEGER,
    UNIQUE (server, account),
    UNIQUE (user, server)
);
CREATE TABLE chat_mutes (user TEXT NOT NULL, job TEXT NOT NULL, job_name TEXT NOT NULL, until INTEGER, UNIQUE (user, job, job_name));
CREATE TABLE chat_connections (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID; -- service::ChatStatus

-- store::chat::RecordKind
CREATE TABLE chat_records (kind TEXT NOT NULL, key TEXT NOT NULL, expires_at INTEGER NOT NULL, value TEXT NOT NULL, UNIQUE (kind, key));
CREATE INDEX chat_records_by_expiry ON chat_records (expires_at);
