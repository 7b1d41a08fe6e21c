-- The tables of the worked example in docs/guides/history.md: a snapshot and an archive of a source table
-- are loaded from files, and Debezium's topic takes over. Read `orders` with FINAL.
--   {"id": 1, "status": "new", "amount": "39.00", "placed_at": "2026-01-05T09:30:00Z"}
CREATE TABLE orders
(
    id Int64,
    status LowCardinality(String),
    amount Decimal(12, 2),
    placed_at DateTime64(6, 'UTC'),
    _snapshot Bool,
    _version UInt64,
    _deleted UInt8
)
ENGINE = ReplacingMergeTree(_version, _deleted)
ORDER BY id;

-- The orders that no change has touched since the snapshot, and those that one has.
CREATE VIEW order_origins AS
SELECT if(_snapshot, 'snapshot', 'changelog') AS origin, count() AS orders, sum(amount) AS amount
FROM orders FINAL
GROUP BY origin;
