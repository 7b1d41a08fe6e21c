-- The benchmark's flat workload: ten columns from about 250 bytes of JSON.
CREATE TABLE page_views
(
    id UInt64,
    viewed_at DateTime64(3, 'UTC'),
    user_id UInt32,
    session String,
    country LowCardinality(String),
    device LowCardinality(String),
    url String,
    duration_ms UInt32,
    score Float64,
    signed_in Bool
)
ENGINE = MergeTree
ORDER BY id;
