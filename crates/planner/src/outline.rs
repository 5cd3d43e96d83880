//! How a plan describes itself. `EXPLAIN`, `shardwire explain` and the snapshot tests all print this.

use shardwire_base::placement::ShardSet;

#[derive(Clone, Debug)]
pub struct Outline {
    title: String,
    details: Vec<String>,
    children: Vec<Outline>,
}

impl Outline {
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), details: Vec::new(), children: Vec::new() }
    }

    pub fn detail(mut self, label: &str, text: impl AsRef<str>) -> Self {
        self.details.push(format!("{label}: {}", text.as_ref().lines().map(str::trim).collect::<Vec<_>>().join(" ")));
        self
    }

    pub fn details(self, label: &str, texts: impl IntoIterator<Item = String>) -> Self {
        texts.into_iter().fold(self, |outline, text| outline.detail(label, text))
    }

    /// Adds lines as they are.
    pub fn notes(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.details.extend(lines);
        self
    }

    pub fn child(mut self, child: Self) -> Self {
        self.children.push(child);
        self
    }

    /// Laid out as Postgres lays out a plan.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = vec![self.title.clone()];
        lines.extend(self.details.iter().map(|detail| format!("  {detail}")));
        for child in &self.children {
            let margins = std::iter::once("  ->  ").chain(std::iter::repeat("      "));
            lines.extend(margins.zip(child.lines()).map(|(margin, line)| format!("{margin}{line}")));
        }
        lines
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
