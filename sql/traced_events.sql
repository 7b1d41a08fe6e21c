-- Columns with these names are filled from the Kafka record. Each is optional, and `weir verify`
-- needs the first three.
--   {"id": 17, "amount": 18}
CREATE TABLE traced_events
(
    id UInt64,
    amount UInt32,
    _topic LowCardinality(String),
    _partition UInt32,
    _offset UInt64,
    _timestamp DateTime('UTC'),
    _timestamp_ms DateTime64(3, 'UTC'),
    _key String,
    _headers Map(String, String)
)
ENGINE = MergeTree
ORDER BY (_topic, _partition, _offset);
