-- The source table of orders.sql with a sign: -1 takes an old row back and +1 adds a new one, so
-- a summing view stays right through updates and deletes. The changelog must carry whole old rows,
-- which in PostgreSQL takes ALTER TABLE orders REPLICA IDENTITY FULL.
--   SELECT status, sum(orders), sum(revenue) FROM revenue_by_status GROUP BY status
CREATE TABLE signed_orders
(
    id Int64,
    status LowCardinality(String),
    amount Decimal(12, 2),
    placed_at DateTime64(6, 'UTC'),
    _sign Int8
)
ENGINE = CollapsingMergeTree(_sign)
ORDER BY id;

CREATE TABLE revenue_by_status
(
    status LowCardinality(String),
    orders Int64,
    revenue Decimal(38, 2)
)
ENGINE = SummingMergeTree
ORDER BY status;

CREATE MATERIALIZED VIEW revenue_by_status_view TO revenue_by_status AS
SELECT status, sum(_sign) AS orders, sum(amount * _sign) AS revenue
FROM signed_orders
GROUP BY status;
