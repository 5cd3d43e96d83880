//! The router must answer as one plain Postgres does. No expected answer is written down.

mod answer;
mod case_file;
mod cases;
mod fixture;
mod generator;
mod stored;
