-- Every change to the source table of orders.sql. An update is a -U row, if the changelog has the
-- old row, and then a +U row.
--   SELECT _source_ts, _op, status FROM order_history WHERE id = 17 ORDER BY _version
CREATE TABLE order_history
(
    id Int64,
    status LowCardinality(String),
    amount Decimal(12, 2),
    placed_at DateTime64(6, 'UTC'),
    _op Enum8('+I', '-U', '+U', '-D'),
    _version UInt64,
    _source_ts DateTime64(3, 'UTC'),
    _snapshot Bool
)
ENGINE = MergeTree
ORDER BY (id, _version);
