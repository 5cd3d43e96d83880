//! The session of a client whose frames are converted: tells the converter the types of binary values, and fails a
//! statement whose rows the client's encoding cannot hold before that statement commits.

use bytes::Bytes;

use super::Session;
use crate::encoding::{BinaryColumns, Exception};
use shardwire_base::error::{Error, Result};
use shardwire_base::wire::frontend::{Message, Subject};
use shardwire_base::wire::{Column, Format};
use shardwire_sql::lexer::Statement;
use shardwire_txn::settings::encoding;

impl Session {
    /// Has the socket convert to the encoding that the client's settings name now.
    pub(super) fn follow_encoding(&mut self) {
        self.socket.set_encoding(self.txn.settings().encoding(), self.txn.catalog());
    }

    pub(super) async fn handle_converted(&mut self, frame: &Bytes) -> Result<()> {
        let frame = match frame[0] {
            b'B' => self.convert_bind(frame).await?,
            _ => self.convert(frame, &[])?,
        };
        let is_idle = self.is_idle();
        if let Some(converter) = self.socket.converter() {
            match Message::decode(&frame)? {
                Message::Execute { portal, .. } => {
                    converter.columns = converter.portals.get(portal).cloned().unwrap_or_default();
                }
                Message::Close(Subject::Portal, name) => _ = converter.portals.remove(name),
                Message::Query(_) | Message::Parse { .. } if is_idle => converter.portals.clear(),
                _ => {}
            }
        }
        self.handle(&frame).await?;
        if frame[0] == b'D' {
            self.drain().await?;
            self.socket.convert_replies()?;
        }
        Ok(())
    }

    fn convert(&mut self, frame: &Bytes, parameter_types: &[u32]) -> Result<Bytes> {
        self.socket.converter().map_or_else(|| Ok(frame.clone()), |it| it.request(frame, parameter_types))
    }

    async fn convert_bind(&mut self, frame: &Bytes) -> Result<Bytes> {
        // The message has the same layout before its conversion, and only its names and values differ.
        let Message::Bind(bind) = Message::decode(frame)? else { return Ok(frame.clone()) };
        let (portal, name) = (self.decoded(bind.portal)?, self.decoded(bind.statement)?);
        let prepared = self.statements.get(&name)?;
        self.check_not_failed(prepared.command.as_ref())?;
        self.expect_converted(&prepared.statement())?;
        let formats = bind.parameters.iter().filter(|it| it.value.as_ref().is_some_and(|value| !value.is_ascii()));
        let mut formats = formats.map(|it| it.format).chain(bind.result_formats.iter().copied());
        let mut description = None;
        if formats.any(|format| format == Format::Binary) {
            self.answer_batch().await?;
            let prepared = self.statements.get_to_describe(&name)?;
            description = Some(self.description_of(&prepared).await?);
        }
        let columns = description.iter().flat_map(|told| told.columns.iter().flatten()).enumerate();
        let binary_type = |(at, column): (usize, &Column)| {
            (Format::at(&bind.result_formats, at) == Format::Binary).then_some(column.type_oid)
        };
        let columns: BinaryColumns = columns.map(binary_type).collect();
        if let Some(converter) = self.socket.converter() {
            converter.catalog.clone_from(self.txn.catalog());
            converter.portals.remove(&*portal);
            converter.portals.extend((!columns.is_empty()).then(|| (portal.into(), columns)));
        }
        match self.convert(frame, description.as_ref().map_or(&[], |told| &told.parameter_types)) {
            // Postgres has answered the Parse by the time that it reads the values.
            Err(error) => self.answer_batch().await.and(Err(error)),
            converted => converted,
        }
    }

    fn decoded(&mut self, name: &[u8]) -> Result<Vec<u8>> {
        let mut decoded = bytes::BytesMut::new();
        self.socket.converter().map_or(Ok(()), |it| it.encoding.decode(name, &mut decoded))?;
        Ok(decoded.into())
    }

    /// Readies the converter for a statement of a simple query, which must not commit before its rows are converted.
    pub(super) fn expect_converted_query(&mut self, statement: &Statement<'_>) -> Result<()> {
        if self.may_write_and_return(statement) {
            self.txn.begin_implicit();
        }
        self.expect_converted(statement)
    }

    fn expect_converted(&mut self, statement: &Statement<'_>) -> Result<()> {
        let exception = exception_for(statement)?;
        if let Some(converter) = self.socket.converter() {
            converter.exception = exception;
            converter.catalog.clone_from(self.txn.catalog());
        }
        Ok(())
    }

    fn may_write_and_return(&self, statement: &Statement<'_>) -> bool {
        let calls_user_function = |at: usize| {
            let schema =
                at.checked_sub(2).filter(|_| statement.is_symbol(at - 1, ".")).and_then(|at| statement.name(at));
            statement.name(at).filter(|_| statement.is_symbol(at + 1, "(")).is_some_and(|name| {
                let found = self.txn.catalog().functions(schema.as_deref(), &name, &self.txn.settings().search_path);
                found.iter().any(|function| !function.behavior().reach.writes.is_empty())
            })
        };
        statement.is_any(0, "select with insert update delete merge copy")
            && (0..statement.tokens.len()).any(|at| statement.is_word(at, "returning") || calls_user_function(at))
    }
}

fn exception_for(statement: &Statement<'_>) -> Result<Exception> {
    if statement.is_word(0, "show") && statement.name(1).is_some_and(|name| name == encoding::SETTING) {
        return Ok(Exception::ShowsEncoding);
    }
    if !statement.is_word(0, "copy") {
        return Ok(Exception::None);
    }
    let tokens = 0..statement.tokens.len();
    let options = tokens.skip_while(|&at| !statement.is_any(at, "stdin stdout"));
    let mut options = options.take_while(|&at| !statement.is_word(at, "where"));
    let is_binary = |at| statement.is_word(at, "binary") || statement.string(at).is_some_and(|it| *it == *b"binary");
    if is_binary(1) || options.clone().any(is_binary) {
        let hint = "Use the text or CSV format, or set client_encoding to UTF8.";
        return Err(Error::refused("COPY in binary format is not supported with this client_encoding", hint));
    }
    let names_encoding = |at| statement.is_word(at, "encoding") && !matches!(statement.spelling(at + 1), "," | ")");
    Ok(if options.any(names_encoding) { Exception::CopiesRawData } else { Exception::None })
}
