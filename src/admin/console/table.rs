//! The result of a `SHOW`. It is built a column at a time, so that the types are known even when there are no rows.

use bytes::BytesMut;

use shardwire_base::type_oid;
use shardwire_base::wire::{Column, Format, backend};

enum TableCell {
    Null,
    Text(String),
    Number(i64),
}

pub struct ResultTable {
    pub columns: Vec<Column>,
    rows: std::vec::IntoIter<Vec<TableCell>>,
}

pub struct TableBuilder<T> {
    columns: Vec<Column>,
    rows: Vec<(T, Vec<TableCell>)>,
}

impl ResultTable {
    /// One row for each item.
    pub fn of<T>(items: impl IntoIterator<Item = T>) -> TableBuilder<T> {
        TableBuilder { columns: Vec::new(), rows: items.into_iter().map(|item| (item, Vec::new())).collect() }
    }

    /// Writes up to `limit` of the rows that are left, and returns how many that was.
    pub fn write_rows(&mut self, out: &mut BytesMut, formats: &[Format], limit: usize) -> usize {
        let encode = |(at, cell)| match (cell, Format::at(formats, at)) {
            (TableCell::Null, _) => None,
            (TableCell::Text(text), _) => Some(text.into_bytes()),
            (TableCell::Number(number), Format::Text) => Some(number.to_string().into_bytes()),
            (TableCell::Number(number), Format::Binary) => Some(number.to_be_bytes().to_vec()),
        };
        let write = |row: Vec<TableCell>| {
            let values: Vec<_> = row.into_iter().enumerate().map(encode).collect();
            backend::data_row(out, values.iter().map(Option::as_deref));
        };
        self.rows.by_ref().take(limit).map(write).count()
    }
}

impl<T> TableBuilder<T> {
    pub fn text(self, name: &str, value: impl Fn(&T) -> String) -> Self {
        self.text_or_null(name, |item| Some(value(item)))
    }

    pub fn text_or_null(self, name: &str, value: impl Fn(&T) -> Option<String>) -> Self {
        self.column(Column::text(name), |item| value(item).map_or(TableCell::Null, TableCell::Text))
    }

    pub fn number<N: TryInto<i64>>(self, name: &str, value: impl Fn(&T) -> N) -> Self {
        self.number_or_null(name, |item| Some(value(item)))
    }

    pub fn number_or_null<N: TryInto<i64>>(self, name: &str, value: impl Fn(&T) -> Option<N>) -> Self {
        let column = Column { type_oid: type_oid::INT8, type_size: 8, ..Column::text(name) };
        self.column(column, |item| {
            value(item).and_then(|number| number.try_into().ok()).map_or(TableCell::Null, TableCell::Number)
        })
    }

    fn column(mut self, column: Column, cell: impl Fn(&T) -> TableCell) -> Self {
        self.columns.push(column);
        self.rows.iter_mut().for_each(|(item, cells)| cells.push(cell(item)));
        self
    }

    pub fn done(self) -> ResultTable {
        let rows: Vec<_> = self.rows.into_iter().map(|(_, cells)| cells).collect();
        ResultTable { columns: self.columns, rows: rows.into_iter() }
    }
}
