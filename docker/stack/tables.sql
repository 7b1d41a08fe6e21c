-- The source. weir creates the ClickHouse tables from the records.
CREATE TABLE customers
(
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL,
    country text NOT NULL
);

CREATE TABLE orders
(
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer_id bigint NOT NULL REFERENCES customers,
    status text NOT NULL DEFAULT 'new',
    amount numeric(12, 2) NOT NULL,
    placed_at timestamptz NOT NULL DEFAULT now()
);

CREATE INDEX ON orders (status, id);

INSERT INTO customers (name, country)
SELECT 'Customer ' || n, (ARRAY['BR', 'DE', 'IN', 'JP', 'US'])[1 + n % 5]
FROM generate_series(1, 100) AS n;
