//! `status`, `advise`, `import-pgdog` and routing hints.

mod advise;
mod hints;
mod pgdog;
mod status;

use serde_json::Value;

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}:\n{text}"))
}
