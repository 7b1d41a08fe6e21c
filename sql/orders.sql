-- The current state of a source table, from its changelog. Read it with FINAL:
--   SELECT * FROM orders FINAL
-- weir fills the version and the deleted flag, whose names it reads from the engine. The sorting
-- key is the source's primary key, so the changelog need not carry old rows.
--   CREATE TABLE orders (id bigint PRIMARY KEY, status text NOT NULL,
--                        amount numeric(12, 2) NOT NULL, placed_at timestamptz NOT NULL)
CREATE TABLE orders
(
    id Int64,
    status LowCardinality(String),
    amount Decimal(12, 2),
    placed_at DateTime64(6, 'UTC'),
    _version UInt64,
    _deleted UInt8
)
ENGINE = ReplacingMergeTree(_version, _deleted)
ORDER BY id;
