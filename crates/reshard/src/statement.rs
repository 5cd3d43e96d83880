//! The SQL that repeats one change of one row. Values are parameters, so that like changes share a plan. No I/O.

use super::lookup;
use super::pgoutput::Cell;
use super::table::MovedTable;
use shardwire_catalog::{Generated, TableColumn};
use shardwire_sql::quote;

#[derive(Default)]
pub struct ApplyStatement<'a> {
    sql: String,
    types: Vec<&'a str>,
    values: Vec<Cell<'a>>,
}

impl<'a> ApplyStatement<'a> {
    pub fn insert(table: &'a MovedTable, new: &[Cell<'a>]) -> Self {
        let mut statement = Self::default();
        statement.sql = statement.insertion(table, new);
        statement
    }

    pub fn delete(table: &'a MovedTable, old: &[Cell<'a>]) -> Self {
        let mut statement = Self::default();
        statement.sql = format!("DELETE FROM ONLY {} WHERE {}", table.relation.sql(), statement.finding(table, old));
        statement
    }

    /// Returns the table's columns, in order.
    pub fn delete_returning(table: &'a MovedTable, old: &[Cell<'a>]) -> Self {
        let mut statement = Self::delete(table, old);
        statement.sql += &format!(" RETURNING {}", table.column_names());
        statement
    }

    /// Moves the row, if `from` has it, to a table with the same columns.
    pub fn transfer(from: &'a MovedTable, to: &MovedTable, old: &[Cell<'a>]) -> Self {
        let mut statement = Self::delete_returning(from, old);
        let (name, columns) = (to.relation.sql(), to.column_list());
        statement.sql = format!("WITH moved AS ({}) INSERT INTO {name} {columns} SELECT * FROM moved", statement.sql);
        statement
    }

    pub fn update(table: &'a MovedTable, old: &[Cell<'a>], new: &[Cell<'a>]) -> Self {
        // An UPDATE cannot set a `GENERATED ALWAYS` identity column, and needs a column to set. In those cases the row
        // is deleted and inserted again.
        let is_fixed = |column: &TableColumn| column.generated == Generated::IdentityAlways;
        if table.columns.iter().any(is_fixed) || new.iter().all(|cell| *cell == Cell::Unchanged) {
            let mut statement = Self::delete(table, old);
            let insertion = statement.insertion(table, new);
            statement.sql = format!("WITH former AS ({} RETURNING *) {insertion} FROM former", statement.sql);
            return statement;
        }
        let mut statement = Self::default();
        let changed = table.columns.iter().zip(new).filter(|(_, cell)| **cell != Cell::Unchanged);
        let assign = |(column, cell): (&'a TableColumn, &Cell<'a>)| {
            format!("{} = {}", quote::name(&column.name), statement.parameter(column, *cell))
        };
        let assignments = changed.map(assign).collect::<Vec<_>>().join(", ");
        let condition = statement.finding(table, old);
        statement.sql = format!("UPDATE ONLY {} SET {assignments} WHERE {condition}", table.relation.sql());
        statement
    }

    /// What follows the name in `PREPARE`.
    pub fn definition(&self) -> String {
        format!("{} AS {}", parenthesized(&self.types), self.sql)
    }

    /// What follows the name in `EXECUTE`.
    pub fn arguments(&self) -> String {
        let literal = |cell: &Cell| if let Cell::Text(text) = cell { quote::literal(text) } else { "NULL".into() };
        parenthesized(&self.values.iter().map(literal).collect::<Vec<_>>())
    }

    fn parameter(&mut self, column: &'a TableColumn, value: Cell<'a>) -> String {
        self.types.push(&column.type_name);
        self.values.push(value);
        format!("${}", self.values.len())
    }

    /// Takes unchanged values from a relation called `former`.
    fn insertion(&mut self, table: &'a MovedTable, new: &[Cell<'a>]) -> String {
        let value = |(column, cell): (&'a TableColumn, &Cell<'a>)| match cell {
            Cell::Unchanged => format!("former.{}", quote::name(&column.name)),
            _ => self.parameter(column, *cell),
        };
        let values = table.columns.iter().zip(new).map(value).collect::<Vec<_>>().join(", ");
        format!("INSERT INTO {} {} OVERRIDING SYSTEM VALUE SELECT {values}", table.relation.sql(), table.column_list())
    }

    /// A condition that holds for one row: this one, or in a table without a key, one that is identical to it.
    fn finding(&mut self, table: &'a MovedTable, old: &[Cell<'a>]) -> String {
        let (mut conditions, mut unhashed) = (Vec::new(), Vec::new());
        for (position, (column, cell)) in table.columns.iter().zip(old).enumerate() {
            let name = quote::name(&column.name);
            if table.unique_key.contains(&position) && *cell == Cell::Null {
                conditions.push(format!("{name} IS NULL"));
            } else if table.unique_key.contains(&position) {
                conditions.push(format!("{name} = {}", self.parameter(column, *cell)));
            } else if table.unique_key.is_empty() && *cell == Cell::Null {
                conditions.push(format!("{name}::text IS NULL"));
            } else if table.unique_key.is_empty() {
                // As text, because many types have no `=`, and for others it is not identity: 1.0 = 1.00.
                let value = self.parameter(column, *cell);
                conditions.push(format!("{name}::text COLLATE \"C\" = {value}::text COLLATE \"C\""));
                if !table.hashable.contains(&position) {
                    unhashed.push(format!("pg_catalog.record_image_eq(ROW({name}), ROW({value}))"));
                }
            }
        }
        let wanted = lookup::hash(table, |position| self.parameter(&table.columns[position], old[position]));
        conditions
            .extend(lookup::hash_of_columns(table).zip(wanted).map(|(found, wanted)| format!("{found} = {wanted}")));
        let condition = if conditions.is_empty() { "true".into() } else { conditions.join(" AND ") };
        if table.unique_key.is_empty() {
            // The database's settings may print two values alike, such as two points under `extra_float_digits = 0`.
            let order =
                if unhashed.is_empty() { String::new() } else { format!("ORDER BY ({}) DESC", unhashed.join(", ")) };
            return format!(
                "ctid = (SELECT ctid FROM ONLY {} WHERE {condition} {order} LIMIT 1)",
                table.relation.sql()
            );
        }
        condition
    }
}

fn parenthesized(items: &[impl std::borrow::Borrow<str>]) -> String {
    if items.is_empty() { String::new() } else { format!("({})", items.join(", ")) }
}
