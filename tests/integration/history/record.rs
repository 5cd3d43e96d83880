//! What clients did and saw. Each key holds a list, and a transaction reads lists or appends an element that no other
//! does. So a read shows exactly which writes came before it.

pub type Key = usize;
pub type Element = i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Committed,
    Failed,
    Unknown,
}

#[derive(Clone, Debug)]
pub enum Step {
    Append { keys: Vec<Key>, element: Element },
    Read { lists: Vec<(Key, Vec<Element>)>, locks: bool },
}

#[derive(Clone, Debug)]
pub struct Transaction {
    pub client: usize,
    /// One for each statement.
    pub steps: Vec<Step>,
    pub outcome: Outcome,
}

pub struct History {
    pub level: Level,
    /// Each client's are in the order in which it ran them.
    pub transactions: Vec<Transaction>,
    /// For each key, its shard and the list that it ended with.
    pub keys: Vec<(usize, Vec<Element>)>,
}

impl Level {
    pub const ALL: [Self; 3] = [Self::ReadCommitted, Self::RepeatableRead, Self::Serializable];

    pub fn sql(self) -> &'static str {
        ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"][self as usize]
    }
}

impl Transaction {
    pub fn appends(&self) -> impl Iterator<Item = (Key, Element)> {
        self.steps.iter().flat_map(|step| match step {
            Step::Append { keys, element } => keys.iter().map(|&key| (key, *element)).collect(),
            Step::Read { .. } => Vec::new(),
        })
    }
}
