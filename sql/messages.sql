-- The smallest target: one field of each record fills one column.
--   {"message": "qq"}
CREATE TABLE messages
(
    message String
)
ENGINE = MergeTree
ORDER BY message;
