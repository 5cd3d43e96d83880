//! Lets one shard try a `WITH` whose later writes take their keys from earlier ones, since there are often no such keys.
//!
//! ```sql
//! WITH done AS (UPDATE jobs SET .. WHERE id = $1 RETURNING waiters)
//! UPDATE jobs SET .. WHERE id IN (SELECT unnest(waiters) FROM done)
//! ```
//!
//! If the subquery has no row, the second write changes nothing on any shard. A [`Guard`] tells if it has one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use super::{Guard, LookUp, Work};
use crate::bind::{Analysis, within};
use crate::footprint::Keys;
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{Action, Body, Expr, ExprKind, Query, Span, Sublink};

/// A failed attempt counts this much, and each execution takes one off. So a statement that finds keys once in ten times
/// is always tried, and one that always finds them is seldom.
const FAILURE_DEBT: u8 = 10;
const MOST_DEBT: u8 = 3 * FAILURE_DEBT;

/// Keeps a statement whose guard usually fails from running twice each time.
#[derive(Clone, Debug, Default)]
pub struct Backoff(Arc<AtomicU8>);

impl Backoff {
    pub fn allows_attempt(&self) -> bool {
        let debt = self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |debt| debt.checked_sub(1));
        debt.unwrap_or(0) < MOST_DEBT
    }

    pub fn note_failure(&self) {
        _ = self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |debt| debt.checked_add(FAILURE_DEBT));
    }
}

pub(super) fn look_up(statement: &Statement, query: &Query, analysis: &Analysis) -> Option<LookUp> {
    let with = query.with.as_ref().filter(|with| !with.recursive)?;
    let mut rest = analysis.footprint(Span::new(0, statement.tokens.len()));
    if analysis.findings.uses_view || rest.scans.len() != analysis.scans.len() {
        return None;
    }
    let (mut targets, mut conditions) = (Vec::new(), Vec::new());
    for part in with.ctes.iter().map(|cte| &cte.query).chain([query]) {
        let Body::Change(change) = &part.body else { continue };
        let (Action::Update { filter: Some(filter), .. } | Action::Delete { filter: Some(filter), .. }) =
            &change.action
        else {
            continue;
        };
        let target = change.target.name_span;
        if analysis.footprint(target).scans.iter().any(|scan| scan.keys == Keys::All) {
            let guarded = |condition: &Expr| Some((condition.span.start, earlier_rows(condition, analysis)?));
            conditions.push(filter.conjuncts().iter().find_map(guarded)?);
            targets.push(target.start);
        }
    }
    let mut scans = analysis.scans.iter();
    rest.scans.retain(|_| scans.next().is_some_and(|scan| !targets.contains(&scan.at)));
    (!conditions.is_empty() && rest.is_keyed()).then(|| LookUp {
        rest,
        unique: None,
        guard: Some(Guard::before_conditions(&conditions, statement)),
        is_single_table: false,
        work: Work::SeveralWrites,
        backoff: Some(Backoff::default()),
    })
}

/// The subquery of `x IN (..)`, if it reads the `WITH` and gives the same rows however often it is evaluated.
fn earlier_rows(condition: &Expr, analysis: &Analysis) -> Option<Span> {
    let (ExprKind::Subquery(Sublink::In, rows), notes) = (&condition.kind, &analysis.notes) else { return None };
    // Postgres runs a `WITH` query that writes or is volatile once, however often it is read.
    let reads_cte = |at: &usize| notes.cte_uses_in(rows.span).iter().any(|used| used.0 == *at);
    let is_steady = within(&notes.unrepeatable, rows.span, |&at| at).iter().all(reads_cte)
        && !notes.queries.get(&rows.span)?.is_correlated;
    // A name that the binder left unresolved may be a column of the target, such as `ctid`.
    let is_resolved = notes.uses_in(rows.span).iter().all(|used| used.var.is_some());
    (is_steady && is_resolved && !notes.cte_uses_in(rows.span).is_empty()).then_some(rows.span)
}
