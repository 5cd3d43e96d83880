//! An immutable picture of tables, views, functions and types. No I/O.
