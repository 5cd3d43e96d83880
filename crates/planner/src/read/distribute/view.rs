//! Plans a view that shards cannot compute alone, from its definition.
//!
//! Postgres reads a view's tables with its owner's rights. Where the client's would not give the same rows, the view's
//! fragments are opened under the owner's role and hold none of the client's text, and only their result is passed on.

use super::exchange::Reduction;
use super::{Mode, Planner, Site, Subplan};
use crate::read::logical::View;
use crate::read::sql::sql;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::TEMPORARY_SCHEMA;
use shardwire_sql::quote;

/// A view's owner, and whether the client is that role, may become it, and may read all that the view names.
const RIGHTS: &str = "SELECT pg_catalog.pg_get_userbyid(v.relowner)::pg_catalog.text, \
    (pg_catalog.pg_get_userbyid(v.relowner) = CURRENT_USER)::pg_catalog.text, \
    pg_catalog.pg_has_role(SESSION_USER, v.relowner, \
        CASE WHEN pg_catalog.current_setting('server_version_num')::int < 160000 THEN 'MEMBER' ELSE 'SET' END)::pg_catalog.text, \
    (NOT EXISTS (SELECT FROM pg_catalog.pg_rewrite r \
        JOIN pg_catalog.pg_depend d ON d.classid = r.tableoid AND d.objid = r.oid AND d.refclassid = v.tableoid \
        JOIN pg_catalog.pg_class t ON t.oid = d.refobjid \
        WHERE r.ev_class = v.oid AND t.oid <> v.oid AND t.relkind <> 'S' AND NOT (pg_catalog.has_table_privilege(t.oid, 'SELECT') \
            AND pg_catalog.has_schema_privilege(t.relnamespace, 'USAGE'))))::pg_catalog.text \
    FROM pg_catalog.pg_class v JOIN pg_catalog.pg_namespace n ON n.oid = v.relnamespace";

impl Planner<'_, '_> {
    /// `push_down` is called if the query around the view may pass its conditions into it.
    pub(super) fn view(&mut self, view: &View, push_down: impl FnOnce(&mut Self)) -> Result<Subplan> {
        if self.view_depth == 0 && !self.checks.contains(&view.check) {
            self.checks.push(view.check.clone());
        }
        let role = if view.is_security_invoker { None } else { self.owner_if_needed(view)? };
        self.view_depth += 1;
        let plan = if role != self.role {
            self.as_role(role, view)
        } else if view.is_security_barrier {
            // Postgres passes no condition down through an `OFFSET`.
            let fence =
                |plan: Subplan| Subplan { sql: sql!["SELECT * FROM (", plan.sql, ") AS part OFFSET 0"], ..plan };
            self.independent(&view.query).map(fence)
        } else {
            push_down(self);
            self.independent(&view.query)
        };
        self.view_depth -= 1;
        plan
    }

    fn as_role(&mut self, role: Option<String>, view: &View) -> Result<Subplan> {
        let outer = (std::mem::replace(&mut self.role, role), std::mem::take(&mut self.providers));
        let plan = self.in_mode(Mode::Distribute, |planner| planner.unmerged_query(&view.query))?;
        let plan = self.delivered(plan, &view.query, Reduction::None, Site::One)?;
        (self.role, self.providers) = outer;
        Ok(plan)
    }

    fn owner_if_needed(&mut self, view: &View) -> Result<Option<String>> {
        let schema = match view.schema.as_str() {
            TEMPORARY_SCHEMA => "n.oid = pg_catalog.pg_my_temp_schema()".into(),
            name => format!("n.nspname = {}", quote::literal(name)),
        };
        let sql = format!("{RIGHTS} WHERE {schema} AND v.relname = {}", quote::literal(&view.name));
        let answer = self.probes.rows(&sql, &[], None, &self.footprint)?.pop().unwrap_or_default();
        let [Some(owner), is_owner, may_become, may_read] = &answer[..] else {
            return Err(Error::refused(
                format!("view \"{}\" changed while the statement was planned", view.name),
                "Try again.",
            ));
        };
        let holds = |value: &Option<String>| value.as_deref() == Some("true");
        if holds(is_owner) || (holds(may_read) && !view.has_row_security) {
            return Ok(None);
        }
        if holds(may_become) {
            return Ok(Some(owner.clone()));
        }
        // Postgres's own error comes first if the client has no right on the view itself.
        if self.view_depth == 0 {
            self.probes.rows(&view.check, &[], None, &self.footprint)?;
        }
        Err(Error::refused(
            format!(
                "view \"{}\" combines the rows of several shards, and this login cannot read them as its owner would",
                view.name
            ),
            "Give the shard key in the query, create the view WITH (security_invoker), or log in to the shards with a role that may SET ROLE to the owner.",
        ))
    }
}
