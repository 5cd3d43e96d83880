//! `RETURN`, `RETURN NEXT` and `RETURN QUERY`.

use super::{DATATYPE_MISMATCH, Frame};
use crate::routine::definition::RoutineKind;
use crate::routine::machine::Machine;
use crate::routine::postgres_error;
use crate::routine::value::{Field, Value};
use shardwire_base::error::Result;
use shardwire_base::type_oid;
use shardwire_catalog::Catalog;
use shardwire_sql::plpgsql::Command;

impl Frame<'_> {
    /// The value of the output parameters, if there are any. They have the first slots.
    fn outputs(&self) -> Option<Value> {
        let slots = self.definition.parameters.iter().zip(&self.variables.slots);
        let values: Vec<_> = slots.filter(|(parameter, _)| parameter.is_output).map(|(_, slot)| &slot.value).collect();
        match values[..] {
            [] => None,
            [only] if self.definition.kind == RoutineKind::Function => Some(only.clone()),
            _ => {
                let row: Vec<_> = values.iter().map(|value| value.text.clone()).collect();
                Some(Value::record(self.result_type.field_list(), &row))
            }
        }
    }
}

/// Unlike an assignment, a result must have the expected fields exactly.
fn check_structure(given: &[Field], expected: &[Field], message: &str, catalog: &Catalog) -> Result<()> {
    let types =
        |fields: &[Field]| -> Vec<_> { fields.iter().map(|field| catalog.base_type(field.data_type.oid)).collect() };
    if types(given) == types(expected) {
        return Ok(());
    }
    let detail = match types(given).iter().zip(types(expected)).position(|(given, expected)| *given != expected) {
        Some(at) => format!("Returned type does not match expected type in column {}.", at + 1),
        None => {
            format!(
                "Number of returned columns ({}) does not match expected column count ({}).",
                given.len(),
                expected.len()
            )
        }
    };
    Err(postgres_error(DATATYPE_MISMATCH, message).with_detail(detail))
}

impl Machine<'_> {
    pub(super) async fn fall_off_end(&mut self, frame: &mut Frame<'_>) -> Result<()> {
        if !frame.definition.returns_set && frame.result_type.oid != type_oid::VOID && frame.outputs().is_none() {
            return Err(postgres_error("2F005", "control reached end of function without RETURN"));
        }
        self.finish(frame, None).await
    }

    pub(super) async fn finish(&mut self, frame: &mut Frame<'_>, expression: Option<&str>) -> Result<()> {
        if frame.definition.returns_set { Ok(()) } else { self.add_result(frame, expression).await }
    }

    pub(super) async fn add_result(&mut self, frame: &mut Frame<'_>, expression: Option<&str>) -> Result<()> {
        let Some(expression) = expression else {
            let value = frame.outputs().unwrap_or_else(|| Value::new(type_oid::VOID, ""));
            return frame.result.push(vec![value.text]);
        };
        let (mut value, catalog) = (self.evaluate(frame, expression).await?, self.catalog());
        if value.text.is_some() && frame.result_type.is_composite(&catalog) {
            if !value.data_type.is_composite(&catalog) {
                let message = "cannot return non-composite value from function returning composite type";
                return Err(postgres_error(DATATYPE_MISMATCH, message));
            }
            value.data_type = self.with_fields(value.data_type).await?;
            if let Some((given, expected)) = value.data_type.fields.as_ref().zip(frame.result_type.fields.as_ref()) {
                check_structure(given, expected, "returned record type does not match expected record type", &catalog)?;
            }
        }
        self.push_result(frame, value).await
    }

    async fn push_result(&mut self, frame: &mut Frame<'_>, value: Value) -> Result<()> {
        let value = self.convert(value, frame.result_type).await?;
        if value.text.is_some() {
            frame.result.columns[0].data_type = value.data_type;
        }
        frame.result.push(vec![value.text])
    }

    pub(super) async fn return_query(&mut self, frame: &mut Frame<'_>, command: &Command) -> Result<()> {
        let prepared = self.prepare_query(frame, command).await?;
        let (table, catalog) = (self.run_prepared(&prepared, 0).await?, self.catalog());
        if !table.returns_rows {
            return Err(postgres_error("42601", "query does not return tuples"));
        }
        let is_composite = frame.result_type.is_composite(&catalog);
        let lone = [Field { name: String::new(), data_type: frame.result_type.clone() }];
        if let Some(expected) = if is_composite { frame.result_type.fields.as_deref() } else { Some(&lone[..]) } {
            check_structure(
                &table.columns,
                expected,
                "structure of query does not match function result type",
                &catalog,
            )?;
        }
        frame.row_count = table.rows.len();
        frame.set_found(frame.row_count > 0);
        for row in table.rows {
            let value = match is_composite {
                true => Value::record(&table.columns, &row),
                false => Value { data_type: frame.result_type.clone(), text: row.into_iter().next().flatten() },
            };
            self.push_result(frame, value).await?;
        }
        Ok(())
    }
}
