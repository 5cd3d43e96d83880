//! Gives a value another type as an assignment in PL/pgSQL does. Unless that is trivial, a shard's PL/pgSQL does it.

use futures_util::future::BoxFuture;

use super::bound_sql::type_sql;
use super::machine::Machine;
use super::postgres_error;
use super::value::{DataType, Value, record_fields, record_literal};
use shardwire_base::error::Result;
use shardwire_base::type_oid::{INT2, INT4, INT8, TEXT, UNKNOWN, VARCHAR};
use shardwire_catalog::Catalog;
use shardwire_sql::quote;

/// A `DO` block returns nothing, so it leaves its result in a setting. That may be a value which only a definer may see.
pub const READ_RESULT: &str =
    "SELECT pg_catalog.current_setting('shardwire.value'), pg_catalog.set_config('shardwire.value', '', true)";

/// A `DO` statement that runs these steps, after which [`READ_RESULT`] gives the text that `result` computes.
pub fn snippet(declarations: &str, steps: &str, result: &str) -> String {
    let keep = format!("PERFORM pg_catalog.set_config('shardwire.value', {result}, true);");
    format!("DO {}", quote::literal(&format!("DECLARE {declarations} BEGIN {steps} {keep} END")))
}

/// SQL for a value, without a parameter.
pub fn literal(value: &Value, catalog: &Catalog) -> Result<String> {
    let Some(text) = &value.text else { return Ok("NULL".into()) };
    if value.data_type.is_anonymous() {
        return Ok(quote::literal(text));
    }
    Ok(format!("{}::{}", quote::literal(text), type_sql(value.data_type.oid, catalog)?))
}

impl Machine<'_> {
    /// Adds the fields of a composite type.
    pub async fn with_fields(&mut self, mut data_type: DataType) -> Result<DataType> {
        if data_type.fields.is_none() && !data_type.is_anonymous() && data_type.is_composite(&self.catalog()) {
            data_type.fields = Some(self.columns_of("SELECT ($1).*", &[data_type.oid]).await?.into());
        }
        Ok(data_type)
    }

    pub async fn type_with_modifier(&mut self, data_type: &DataType) -> Result<String> {
        let (catalog, modifier) = (self.catalog(), data_type.modifier);
        let name = type_sql(data_type.oid, &catalog)?;
        if modifier < 0 {
            return Ok(name.to_owned());
        }
        let name = quote::literal(name);
        self.ask_once(None, &format!("SELECT pg_catalog.format_type({name}::pg_catalog.regtype, {modifier})")).await
    }

    /// The result of a [`snippet`].
    pub async fn compute(&mut self, snippet: &str) -> Result<String> {
        self.ask_value(Some(snippet), READ_RESULT).await.map_err(|error| error.without_field(b'W').without_field(b'q'))
    }

    pub async fn convert(&mut self, value: Value, target: &DataType) -> Result<Value> {
        let converted = self.convert_all(vec![value], std::slice::from_ref(target)).await?.pop();
        Ok(converted.unwrap_or_else(|| Value::null(target.clone())))
    }

    /// Gives one value for each target, in one round trip. Values that are missing are NULL.
    pub fn convert_all<'a>(
        &'a mut self,
        values: Vec<Value>,
        targets: &'a [DataType],
    ) -> BoxFuture<'a, Result<Vec<Value>>> {
        Box::pin(async move {
            let (catalog, mut converted, mut asked) = (self.catalog(), Vec::new(), Vec::new());
            let mut declarations = String::new();
            let values = values.into_iter().chain(std::iter::repeat(Value::null(DataType::TEXT)));
            for (at, (mut value, target)) in values.zip(targets).enumerate() {
                if target.is_composite(&catalog) && (target.is_anonymous() || value.data_type.is_composite(&catalog)) {
                    value = self.convert_record(value, target).await?;
                }
                if target.is_anonymous() {
                    converted.push(value);
                    continue;
                }
                if !stays_the_same(&value, target, &catalog) {
                    let target = self.type_with_modifier(target).await?;
                    declarations += &format!("v{at} {target} := {}; ", literal(&value, &catalog)?);
                    asked.push(at);
                }
                converted.push(Value { data_type: target.clone(), text: value.text });
            }
            if !asked.is_empty() {
                let names: Vec<_> = asked.iter().map(|at| format!("v{at}")).collect();
                let row = snippet(&declarations, "", &format!("ROW({})::pg_catalog.text", names.join(", ")));
                for (at, text) in asked.into_iter().zip(record_fields(&self.compute(&row).await?)) {
                    converted[at].text = text;
                }
            }
            Ok(converted)
        })
    }

    /// Converts field by field. A domain's constraints are left to the caller.
    async fn convert_record(&mut self, value: Value, target: &DataType) -> Result<Value> {
        let catalog = self.catalog();
        if !value.data_type.is_composite(&catalog) {
            if value.text.is_some() {
                return Err(postgres_error("42804", "cannot assign non-composite value to a record variable"));
            }
            return Ok(Value::null(target.clone()));
        }
        let value = Value { data_type: self.with_fields(value.data_type).await?, ..value };
        let mut target = self.with_fields(target.clone()).await?;
        if target.fields.is_none() || (value.data_type.oid == target.oid && !target.is_anonymous()) {
            return Ok(value);
        }
        target.oid = catalog.base_type(target.oid);
        if value.text.is_none() {
            return Ok(Value::null(target));
        }
        let types: Vec<_> = target.field_list().iter().map(|field| field.data_type.clone()).collect();
        let fields = self.convert_all(value.fields(), &types).await?;
        Ok(Value { data_type: target, text: Some(record_literal(fields.iter().map(|field| field.text.as_deref()))) })
    }
}

/// Whether the value's text is surely that of a valid value of the target, with the same meaning.
fn stays_the_same(value: &Value, target: &DataType, catalog: &Catalog) -> bool {
    let source = &value.data_type;
    let Some(text) = &value.text else { return catalog.base_type(target.oid) == target.oid };
    match (source.oid, target.oid) {
        _ if target.modifier >= 0 => (source.oid, source.modifier) == (target.oid, target.modifier),
        (TEXT | VARCHAR | UNKNOWN, TEXT | VARCHAR) | (INT2 | INT4, INT8) => true,
        (INT2 | INT8, INT4) => text.parse::<i32>().is_ok(),
        (from, to) => from == to || catalog.base_type(from) == to,
    }
}
