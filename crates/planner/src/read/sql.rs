//! SQL for a shard, with holes for what is known only when it runs.

/// Joins texts and [`Sql`] values as they are, without adding spaces.
macro_rules! sql {
    ($($part:expr),* $(,)?) => {{
        let mut sql = $crate::read::Sql::default();
        $(sql.push($part);)*
        sql
    }};
}
pub(super) use sql;

#[derive(Clone, Debug, Default)]
pub struct Sql(Vec<Part>);

#[derive(Clone, Debug)]
pub enum Part {
    Text(String),
    /// A parenthesized query for the rows of an exchange, as its transport carries them: columns `c1`, `c2` and so on.
    Input(usize),
    /// The same, but it need give only the rows that one run of a correlated subquery can use.
    Search(Box<Search>),
    /// How many rows a shard may lock, or `ALL`.
    RowCount,
    /// An array of the `ctid`s that a shard is to lock. [`Sql::with_row_ids`] fills it in.
    RowIds,
    /// Prints nothing, and says that the text names this CTE. Only SQL that is still being planned has it.
    Uses(usize),
    /// The same for a table, which the text that follows reads where it runs.
    Scan,
}

/// The rows of an exchange whose key is at or next to a value. Others may come with them.
#[derive(Clone, Debug)]
pub struct Search {
    pub input: usize,
    /// SQL over `c1`, `c2` and so on.
    pub key: String,
    /// SQL of the same type and collation, over the columns of the queries around the rows.
    pub value: String,
    pub matching: Matching,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matching {
    Equal,
    /// Those with that key, and those with the next greater one.
    Next,
    Previous,
}

impl Sql {
    pub fn push(&mut self, more: impl Into<Self>) {
        for part in more.into().0 {
            match (self.0.last_mut(), part) {
                (Some(Part::Text(last)), Part::Text(text)) => last.push_str(&text),
                (_, part) => self.0.push(part),
            }
        }
    }

    /// Adds more after a space, unless punctuation makes that needless.
    pub(super) fn push_word(&mut self, more: impl Into<Self>) {
        let more = more.into();
        let is_opened = matches!(self.0.last(), Some(Part::Text(last)) if last.ends_with(['(', ' ']));
        let is_closing = matches!(more.0.first(), Some(Part::Text(next)) if next.starts_with([',', ')', ':']));
        if !(self.is_empty() || more.is_empty() || is_opened || is_closing) {
            self.push(" ");
        }
        self.push(more);
    }

    pub(super) fn list<T: Into<Self>>(items: impl IntoIterator<Item = T>, separator: &str) -> Self {
        let mut list = Self::default();
        for (at, item) in items.into_iter().enumerate() {
            list.push(if at == 0 { "" } else { separator });
            list.push(item);
        }
        list
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn parts(&self) -> &[Part] {
        &self.0
    }

    pub fn inputs(&self) -> impl Iterator<Item = usize> {
        self.0.iter().filter_map(|part| match part {
            Part::Input(input) => Some(*input),
            Part::Search(search) => Some(search.input),
            _ => None,
        })
    }

    pub(super) fn has_scan(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Scan))
    }

    /// Drops the parts that only the planner reads.
    pub(super) fn finished(self) -> Self {
        Self::list(self.0.into_iter().filter(|part| !matches!(part, Part::Uses(_) | Part::Scan)), "")
    }

    /// The length of its text.
    pub(super) fn bytes(&self) -> usize {
        self.0.iter().map(|part| if let Part::Text(text) = part { text.len() } else { size_of::<Part>() }).sum()
    }

    pub fn with_row_ids(&self, array: &str) -> Self {
        let filled = |part: &Part| if let Part::RowIds = part { Part::Text(array.into()) } else { part.clone() };
        Self(self.0.iter().map(filled).collect())
    }

    pub fn print(&self, row_count: &str, mut input: impl FnMut(usize, Option<&Search>) -> String) -> String {
        let mut sql = String::new();
        for part in &self.0 {
            match part {
                Part::Text(text) => sql += text,
                Part::Input(at) => sql += &input(*at, None),
                Part::Search(search) => sql += &input(search.input, Some(search)),
                Part::RowCount => sql += row_count,
                Part::RowIds | Part::Uses(_) | Part::Scan => {}
            }
        }
        sql
    }
}

impl From<Part> for Sql {
    fn from(part: Part) -> Self {
        Self(vec![part])
    }
}

impl From<String> for Sql {
    fn from(text: String) -> Self {
        if text.is_empty() { Self::default() } else { Part::Text(text).into() }
    }
}

impl From<&str> for Sql {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<&String> for Sql {
    fn from(text: &String) -> Self {
        text.clone().into()
    }
}

impl From<&Sql> for Sql {
    fn from(sql: &Sql) -> Self {
        sql.clone()
    }
}
