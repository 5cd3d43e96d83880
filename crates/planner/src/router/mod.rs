//! The first level of planning: from a statement's shape to the rule that picks its shard from its values.

mod routines;
mod session_effects;
mod skip_locked;
mod unreadable;

use foldhash::HashMap;

use crate::ExplainFormat;
use crate::bind::{self, Analysis, Literals};
use crate::explain_options::ExplainOptions;
use crate::footprint::Confinement;
use crate::look_up::LookUp;
use crate::rewrite::SessionNeeds;
use crate::route::{AssumedType, Choice, Route};
use crate::value::{Form, Source, declared_type};
use crate::{Context, CrossShardUpsert, Destination, SettingRoute, ddl};
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_catalog::Effects;
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{self, Body, ExprKind, Query, Span};

/// For anything but a `COPY`.
pub fn route(statement: &Statement, context: &Context) -> Result<Route> {
    route_by_kind(statement, context).map(|route| with_session_effects(route, statement, context))
}

fn route_by_kind(statement: &Statement, context: &Context) -> Result<Route> {
    if ddl::claims(statement, context) {
        return routines::route_utility(statement, context);
    }
    let Some(options) = ExplainOptions::read(statement) else { return route_query(statement, 0, context) };
    if options.analyzes && ddl::claims(&options.explained(statement), context) && context.map.shard_count() > 1 {
        let route = ddl::route(&options.explained(statement), context)?;
        return Ok(Route { describable: true, choice: Choice::Fixed(Destination::Distributed), ..route });
    }
    let explained = route_query(&options.explained(statement), options.length, context)?;
    let mut route = if options.analyzes { explained } else { Route { access: Access::Read, ..explained } };
    (route.only_settings, route.calls_routines) = (false, false);
    // An option may be a literal.
    route.reads_literals = true;
    // Other formats are read by programs, which expect one shard's plan and nothing more.
    route.choice = match route.choice {
        Choice::ByKeys(footprint) if options.format == Some(ExplainFormat::Text) && route.colos > 0 => {
            route.by_settings = None;
            Choice::Explained(footprint)
        }
        other => other,
    };
    Ok(route)
}

/// `offset` is how many of the client's tokens come before the statement.
fn route_query(statement: &Statement, offset: usize, context: &Context) -> Result<Route> {
    let query = match parse::parse(statement) {
        Ok(query) => query,
        Err(problem) => return unreadable::route(statement, problem, context),
    };
    let analysis = bind::analyze(statement, &query, context, Literals::ByPosition(offset))?;
    let footprint = analysis.footprint(Span::new(0, statement.tokens.len()));
    let may_follow_settings = analysis.may_follow_settings();
    let mut look_up = LookUp::of(statement, &query, &analysis, context);
    let Analysis { findings, access, mut effects, refusal, set_config_calls, .. } = analysis;
    effects.unknown_settings |= !set_config_calls.is_empty();
    let colos = footprint.colos();
    let needs_plan = refusal.is_some()
        || findings.writes_reference
        || findings.uses_cursor
        || (effects.changes_keys && CrossShardUpsert::of(statement, context).is_some());
    look_up.take_if(|_| needs_plan || context.map.shard_count() == 1);
    let unique_values = look_up.iter().flat_map(|look_up| &look_up.unique).map(|unique| &unique.values);
    let mut assumed = assumed_types(statement, footprint.scans.iter().chain(unique_values), context);
    let mut by_settings = None;
    if may_follow_settings && !needs_plan && !effects.needs_router() && context.map.shard_count() > 1 {
        let analysis = bind::analyze_with_settings(statement, &query, context, Literals::ByPosition(offset))?;
        let footprint = analysis.footprint(Span::new(0, statement.tokens.len()));
        assumed.extend(assumed_types(statement, footprint.scans.iter(), context));
        by_settings = analysis.settings.and_then(|settings| SettingRoute::new(footprint, &settings.checks));
    }
    let choice = if needs_plan && context.map.shard_count() > 1 || effects.needs_router() {
        Choice::Fixed(Destination::Distributed)
    } else {
        Choice::ByKeys(footprint)
    };
    Ok(Route {
        access,
        effects,
        needs: SessionNeeds::default(),
        only_settings: only_sets(&query),
        unknown_names: findings.unknown_names,
        describable: true,
        reads_literals: findings.reads_literals,
        uses_view: findings.uses_view && context.map.shard_count() > 1,
        alters_defaults: false,
        calls_routines: findings.calls_routines,
        only_claims_rows: false,
        colos,
        by_settings,
        look_up,
        choice,
        assumed_types: assumed,
        set_config_calls: set_config_calls.iter().map(|call| call.map(|at| Some(at? + offset))).collect(),
    })
}

fn assumed_types<'a>(
    statement: &Statement,
    scans: impl Iterator<Item = &'a Confinement>,
    context: &Context,
) -> Vec<AssumedType> {
    let mut uses = HashMap::<usize, usize>::default();
    for number in (0..statement.tokens.len()).filter_map(|at| statement.parameter(at)) {
        *uses.entry(number).or_default() += 1;
    }
    let mut assumed = Vec::new();
    for scan in scans.filter(|_| context.map.shard_count() > 1) {
        scan.keys.each_value(&mut |value| {
            if let Source::Parameter(parameter) = value.source
                && !matches!(value.form, Form::Guard(_))
                && declared_type(context.parameter_types, parameter).is_none()
                && uses.get(&(parameter + 1)).is_some_and(|&count| count > 1)
            {
                assumed.push(AssumedType { parameter, form: value.form, key_type: scan.key_type });
            }
        });
    }
    assumed
}

fn only_sets(query: &Query) -> bool {
    let Body::Select(select) = &query.body else { return false };
    let is_constant = |arg| bind::constant_token(arg).is_some();
    let is_bare = query.with.is_none() && query.span.end == select.items_end && !select.items.is_empty();
    is_bare
        && select.items.iter().all(|item| {
            matches!(&item.expr.kind, ExprKind::Call(call) if call.name.is_built_in("set_config"))
                && item.expr.args.iter().all(is_constant)
        })
}

/// Adds what the statement may leave on its connection without naming it.
pub fn with_session_effects(mut route: Route, statement: &Statement, context: &Context) -> Route {
    let left = session_effects::of(statement, &route, context);
    route.effects.merge(&left);
    if route.effects.unknown_settings && route.set_config_calls.is_empty() {
        // Code computes the names, and no catalog lists custom settings. These are the ones that other code would miss.
        route.effects.merge(&Effects { settings: context.catalog.settings_read(), ..Effects::default() });
    }
    route.needs = SessionNeeds::of(statement, context);
    route.only_claims_rows = !route.uses_view && skip_locked::only_claims_rows(statement, context);
    // A look-up may run twice, so it must leave nothing that a second run would repeat.
    let is_repeatable = Effects { changes_keys: false, notifies: false, ..route.effects.clone() }.is_empty();
    route.look_up.take_if(|_| !is_repeatable || statement.is_any(0, "copy explain"));
    route
}
