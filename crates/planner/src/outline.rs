//! How a plan describes itself. `EXPLAIN`, `shardwire explain` and the snapshot tests all print this.

use crate::Destination;
use serde_json::{Value, json};
use shardwire_base::placement::ShardSet;

#[derive(Clone, Debug)]
pub struct Outline {
    title: String,
    details: Vec<Detail>,
    children: Vec<Outline>,
}

#[derive(Clone, Debug)]
enum Detail {
    Text(String, String),
    Count(String, u64),
    /// A line of what a shard said.
    Note(String),
}

impl Outline {
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), details: Vec::new(), children: Vec::new() }
    }

    /// For a statement that one shard gets as it is.
    pub fn relay(destination: Destination) -> Self {
        match destination {
            Destination::Shard(shard) => Self::new(format!("Relay on shard {}", shard.0)),
            _ => Self::new("Relay on any shard"),
        }
    }

    pub fn detail(mut self, label: &str, text: impl AsRef<str>) -> Self {
        self.details
            .push(Detail::Text(label.into(), text.as_ref().lines().map(str::trim).collect::<Vec<_>>().join(" ")));
        self
    }

    pub fn count(mut self, label: &str, count: u64) -> Self {
        self.details.push(Detail::Count(label.into(), count));
        self
    }

    pub fn details(self, label: &str, texts: impl IntoIterator<Item = String>) -> Self {
        texts.into_iter().fold(self, |outline, text| outline.detail(label, text))
    }

    /// Adds lines as they are.
    pub fn notes(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.details.extend(lines.into_iter().map(Detail::Note));
        self
    }

    pub fn child(mut self, child: Self) -> Self {
        self.children.push(child);
        self
    }

    /// Laid out as Postgres lays out a plan.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = vec![self.title.clone()];
        lines.extend(self.details.iter().map(|detail| match detail {
            Detail::Text(label, text) => format!("  {label}: {text}"),
            Detail::Count(label, count) => format!("  {label}: {count}"),
            Detail::Note(line) => format!("  {line}"),
        }));
        for child in &self.children {
            let margins = std::iter::once("  ->  ").chain(std::iter::repeat("      "));
            lines.extend(margins.zip(child.lines()).map(|(margin, line)| format!("{margin}{line}")));
        }
        lines
    }

    /// With the keys `Node Type` and `Plans`, as Postgres has them. Each text is in a list, since a label may repeat.
    pub fn json(&self) -> Value {
        let mut node = json!({ "Node Type": self.title });
        let mut list = |label: &str, item: Value| match &mut node[label] {
            Value::Array(items) => items.push(item),
            missing => *missing = json!([item]),
        };
        for detail in &self.details {
            match detail {
                Detail::Text(label, text) => list(label, json!(text)),
                Detail::Note(line) => list("Shards", json!(line)),
                Detail::Count(..) => {}
            }
        }
        self.children.iter().for_each(|child| list("Plans", child.json()));
        for detail in &self.details {
            if let Detail::Count(label, count) = detail {
                node[label] = json!(count);
            }
        }
        node
    }
}

/// Such as `shard 1` or `shards 0, 2`.
pub fn shard_list(shards: &ShardSet) -> String {
    let numbers: Vec<String> = shards.iter().map(|shard| shard.0.to_string()).collect();
    match numbers.len() {
        0 => "no shard".into(),
        1 => format!("shard {}", numbers[0]),
        _ => format!("shards {}", numbers.join(", ")),
    }
}
