-- The events of an outbox table, as Debezium's EventRouter writes them: the event's id is in the
-- header `id`, and the value is its payload, such as {"order": 17, "total": 30, "customer": {"city": "Oslo"}}.
--   WEIR_TOPICS=outbox.event.order WEIR_TABLE=order_events WEIR_DEDUP_BY=header:id \
--   WEIR_COLUMN_MAP=order_id=order,city=customer.city weir
CREATE TABLE order_events
(
    event_id String MATERIALIZED _headers['id'],
    order_id Int64,
    total Decimal(12, 2),
    city LowCardinality(String),
    _headers Map(String, String),
    _timestamp DateTime64(3, 'UTC')
)
ENGINE = MergeTree
ORDER BY (order_id, _timestamp);

CREATE TABLE totals_by_city
(
    city LowCardinality(String),
    total Decimal(38, 2)
)
ENGINE = SummingMergeTree
ORDER BY city;

CREATE MATERIALIZED VIEW totals_by_city_view TO totals_by_city AS
SELECT city, sum(total) AS total
FROM order_events
GROUP BY city;
