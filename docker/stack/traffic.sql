-- One round of inserts, updates and deletes. The stack runs it once a second.
BEGIN;

UPDATE orders SET status = 'shipped'
WHERE id IN (SELECT id FROM orders WHERE status = 'paid' ORDER BY id LIMIT 20);

UPDATE orders SET status = 'paid' WHERE status = 'new' AND id % 10 <> 0;

DELETE FROM orders WHERE status = 'new';

INSERT INTO orders (customer_id, amount)
SELECT random(1, 100), random(1.00, 500.00) FROM generate_series(1, 20);

-- So that a stack that is left running keeps a small source table.
DELETE FROM orders WHERE id < (SELECT max(id) FROM orders) - 100000;

COMMIT;
