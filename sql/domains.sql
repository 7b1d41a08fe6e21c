-- Tables for an `upsert` topic keyed by `id`, whose records carry no old row. weir looks the old
-- row up by `id`, to delete it when `user_id` changes and to take it out of the sums.
--   key {"id": 7}, value {"user_id": 3, "visits": 120}
CREATE TABLE domains
(
    id UInt64,
    user_id UInt64,
    visits UInt64,
    _version UInt64,
    _deleted UInt8,
    -- The sorting key does not begin with `id`, so without this each lookup would read every row.
    INDEX by_id id TYPE bloom_filter(0.001) GRANULARITY 1
)
ENGINE = ReplacingMergeTree(_version, _deleted)
PARTITION BY user_id % 2
ORDER BY (user_id, id);

CREATE TABLE signed_domains
(
    id UInt64,
    user_id UInt64,
    visits UInt64,
    _sign Int8
)
ENGINE = CollapsingMergeTree(_sign)
PARTITION BY user_id % 2
ORDER BY id;

CREATE TABLE user_totals
(
    user_id UInt64,
    domains Int64,
    visits Int64
)
ENGINE = SummingMergeTree
ORDER BY user_id;

CREATE MATERIALIZED VIEW user_totals_view TO user_totals AS
SELECT user_id, sum(_sign) AS domains, sum(toInt64(signed_domains.visits) * _sign) AS visits
FROM signed_domains
GROUP BY user_id;
