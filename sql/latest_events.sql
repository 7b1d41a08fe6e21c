-- The newest row for each id. Writing a row twice changes nothing here, so weir can send a batch
-- again even when ClickHouse has forgotten its token. Read it with FINAL.
--   {"id": 17, "amount": 18}
CREATE TABLE latest_events
(
    id UInt64,
    amount UInt32,
    _offset UInt64
)
ENGINE = ReplacingMergeTree(_offset)
ORDER BY id;
