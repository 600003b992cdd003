"""What is stored, and how.

The SQL is written once, as *operations*: generators that yield a `Query` and are sent its result. A `Database`
runs an operation in one transaction, on SQLite or on PostgreSQL, and knows nothing about entities.

    database.py     Query, Operation and the Database base class
    sqlite.py       SQLite, on a writer thread and a reader thread
    postgres.py     PostgreSQL, on asyncpg
    schema.py       the tables and the format version
    records.py      operations on state, alarms and idempotent results
    membership.py   operations on nodes and shard ownership
    batch_reader.py coalesces lookups by primary key
    location.py     from the `store` argument to an open Database
"""
