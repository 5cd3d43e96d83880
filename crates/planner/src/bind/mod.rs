//! One walk over a statement that resolves its names, and learns which rows of each table matter ([`graph`]), which
//! parts shards can compute without each other ([`spread`]), and what its functions and triggers may do.

mod call;
mod change;
mod expr;
mod filters;
mod from;
mod graph;
mod naming;
mod notes;
mod order;
mod physical;
mod predicate;
mod query;
mod recursion;
mod scope;
mod select;
mod setting;
mod spread;
mod table;

pub use self::call::{constant_token, reach_refusal};
pub use self::graph::{Graph, Typing, Var};
pub use self::naming::item_name;
pub use self::notes::{
    Buckets, Field, LeafNote, Notes, QueryNote, SharedColumn, Stage, TableNote, Use, UseKind, within,
};
use self::order::Order;
pub use self::physical::{is_null_test, makes_row_id};
use self::query::Named;
use self::scope::Level;
pub use self::scope::SYSTEM_COLUMNS;
use self::setting::SettingBounds;
pub use self::spread::{KeyColumn as SplitKey, Spread};
use super::Context;
use super::footprint::{Confinement, Footprint, Purpose};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::KeyType;
use shardwire_base::sqlstate;
use shardwire_catalog::{Effects, Oid, PolicyCommand, Relation};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{Query, Span};

/// Bounds the columns that a statement's tables, views and stars may expand to.
const MOST_COLUMNS: usize = 1_000_000;

/// How a plan remembers a literal.
#[derive(Clone, Copy, Debug)]
pub enum Literals {
    /// By its position, after this many tokens that were not bound.
    ByPosition(usize),
    ByValue,
}

#[derive(Debug, Default)]
pub struct Analysis<'a> {
    pub graph: Graph,
    /// In the order of the text.
    pub scans: Vec<Scan<'a>>,
    /// The tokens of what only the home shard has.
    pub home: Vec<usize>,
    /// The tokens of what must run on the home shard unless a key says where, such as a call of `nextval`.
    pub home_by_default: Vec<usize>,
    pub notes: Notes<'a>,
    pub effects: Effects,
    pub access: Access,
    pub findings: Findings,
    /// Why no plan over several shards is exact.
    pub refusal: Option<Error>,
    /// The tokens of the name and of `is_local` in each call of `set_config`, where they are constants.
    pub set_config_calls: Vec<[Option<usize>; 2]>,
    /// Present if settings may bound keys.
    pub settings: Option<SettingBounds<'a>>,
    /// Uses of `ctid` and `tableoid` that would compare one shard's values with another's.
    physical_uses: usize,
    /// The names that it gives to `set_config` and to `current_setting`. `None` is one that is not a literal.
    names_set: Vec<Option<String>>,
    names_read: Vec<Option<String>>,
    /// The sequences of its calls of `currval` and `lastval`.
    recalled: Vec<Oid>,
    /// Only one shard will run the statement, so a routine may be left to it if a key says so.
    is_for_route: bool,
    columns: usize,
    secured_tables: usize,
    /// The heights of the syntax trees of the views that are being bound, added up.
    view_height: usize,
}

#[derive(Debug, Default)]
pub struct Findings {
    pub unknown_names: bool,
    pub reads_literals: bool,
    pub reads_setting: bool,
    pub uses_view: bool,
    /// It calls a routine that the router can step through, and that one shard may not be able to run.
    pub calls_routines: bool,
    pub changes_rows: bool,
    pub writes_reference: bool,
    pub moves_key: bool,
    /// It has `WHERE CURRENT OF`.
    pub uses_cursor: bool,
    /// It calls `currval` or `lastval` for a sequence that it may also advance, on any of its shards.
    pub recalls_sequence: bool,
    /// An outer join or a grouping set may turn any column to NULL.
    pub makes_nulls: bool,
}

/// One use of a sharded table.
#[derive(Debug)]
pub struct Scan<'a> {
    /// The token that names it, or the view that it is in.
    pub at: usize,
    pub relation: &'a Relation,
    pub key: Var,
    pub purpose: Purpose,
}

/// Binds one text: the statement's own, or a view's definition.
struct Binder<'a, 'b> {
    context: Context<'a>,
    statement: &'b Statement<'b>,
    literals: Literals,
    found: &'b mut Analysis<'a>,
    notes: Notes<'a>,
    /// The token of the statement that names the outermost view being bound, and how many views deep this one is.
    view: Option<(usize, usize)>,
    /// The queries around `level`.
    levels: Vec<Level>,
    level: Level,
    ctes: Vec<Named>,
    /// The depth of the outermost query that was referred to.
    outermost: usize,
    /// The body of the recursive CTE that is being bound, and its place in `ctes`.
    recursion: Option<(Span, usize)>,
}

pub fn analyze<'a>(
    statement: &Statement,
    query: &Query,
    context: &Context<'a>,
    literals: Literals,
) -> Result<Analysis<'a>> {
    analyze_into(Analysis::default(), statement, query, context, literals)
}

pub fn analyze_with_settings<'a>(
    statement: &Statement,
    query: &Query,
    context: &Context<'a>,
    literals: Literals,
) -> Result<Analysis<'a>> {
    let settings = Some(SettingBounds { command: Some(PolicyCommand::Select), view: None, checks: Vec::new() });
    analyze_into(Analysis { settings, ..Analysis::default() }, statement, query, context, literals)
}

fn analyze_into<'a>(
    mut found: Analysis<'a>,
    statement: &Statement,
    query: &Query,
    context: &Context<'a>,
    literals: Literals,
) -> Result<Analysis<'a>> {
    found.is_for_route = matches!(literals, Literals::ByPosition(_));
    let mut binder = Binder::new(*context, statement, literals, &mut found);
    binder.query_in(query, Order::Seen);
    found.notes = binder.notes;
    if found.columns > MOST_COLUMNS {
        return Err(too_complex());
    }
    found.findings.recalls_sequence = found.recalled.iter().any(|&sequence| found.effects.may_advance(sequence));
    found.notes.sort();
    found.scans.sort_by_key(|scan| scan.at);
    found.home.sort_unstable();
    found.home_by_default.sort_unstable();
    Ok(found)
}

pub fn too_complex() -> Error {
    Error::new(sqlstate::STATEMENT_TOO_COMPLEX, "the statement is too complex to route")
        .with_hint("Split it, or nest its expressions, subqueries, joins and views less deeply.")
}

impl Analysis<'_> {
    /// The shards that this part of the statement needs.
    pub fn footprint(&self, span: Span) -> Footprint {
        let confine = |scan: &Scan| self.graph.confinement(scan.relation, scan.key, scan.purpose);
        let mut scans: Vec<Confinement> = self.scans_in(span).iter().filter_map(confine).collect();
        scans.shrink_to_fit();
        let has = |tokens: &[usize]| !within(tokens, span, |&at| at).is_empty();
        Footprint { needs_home: has(&self.home) || (scans.is_empty() && has(&self.home_by_default)), scans }
    }

    /// Whether it calls `set_config`, and it or a policy may read what that sets.
    pub fn may_read_own_setting(&self) -> bool {
        let may_be_read = |set: &Option<String>| {
            let may_be_it = |read: Option<&String>| set.is_none() || read.is_none() || read == set.as_ref();
            let mut read =
                self.names_read.iter().map(Option::as_ref).chain(self.effects.settings_read.iter().map(Some));
            self.secured_tables > 0 || read.any(may_be_it)
        };
        self.names_set.iter().any(may_be_read)
    }

    pub fn scans_in(&self, span: Span) -> &[Scan<'_>] {
        within(&self.scans, span, |scan| scan.at)
    }
}

impl<'a, 'b> Binder<'a, 'b> {
    fn new(
        context: Context<'a>,
        statement: &'b Statement<'b>,
        literals: Literals,
        found: &'b mut Analysis<'a>,
    ) -> Self {
        let (notes, level) = (Notes::default(), Level::default());
        Self {
            context,
            statement,
            literals,
            found,
            notes,
            view: None,
            levels: vec![],
            level,
            ctes: vec![],
            outermost: 0,
            recursion: None,
        }
    }

    /// Where a token of this text stands in the statement.
    fn site(&self, at: usize) -> usize {
        self.view.map_or(at, |(site, _)| site)
    }

    fn refuse(&mut self, refusal: Error) {
        self.found.refusal.get_or_insert(refusal);
    }

    fn spend(&mut self, columns: usize) {
        self.found.columns += columns;
    }

    /// Charges for comparing one name with this many, and returns whether that is still allowed.
    fn may_search(&mut self, names: usize) -> bool {
        const NAMES_PER_COLUMN: usize = 100;
        self.spend(names / NAMES_PER_COLUMN);
        !self.is_spent()
    }

    fn is_spent(&self) -> bool {
        self.found.columns > MOST_COLUMNS
    }

    fn untyped(&mut self) -> Var {
        self.found.graph.add(Typing::default())
    }

    fn keyed(&mut self, key_type: Option<KeyType>) -> Var {
        self.found.graph.add(Typing { key_type, ..Typing::default() })
    }
}
