//! What the fuzz targets run. Each function panics if its parser breaks a promise on this input.

use bytes::{Bytes, BytesMut};

use shardwire_base::error::Error;
use shardwire_base::wire::frontend::{self, Message};
use shardwire_base::wire::{HEADER_BYTES, backend, frame_length};
use shardwire_engine::copy::{CopyField, EndMarker, FieldReader, NextRow, Splitter, put_field};
use shardwire_planner::copy::{Format, Options};
use shardwire_sql::lexer::{Kind, Lexed, OwnedStatement, Statement};

/// Any bytes are frames or an error, and a message that is written again reads the same.
pub fn frames(data: &[u8]) {
    let mut rest = Bytes::copy_from_slice(data);
    while let Some(length) = frame_length(&rest).ok().flatten().filter(|&length| length <= rest.len()) {
        let frame = rest.split_to(length);
        if let Ok(message) = Message::decode(&frame) {
            rewrite_request(&frame, message);
        }
        rewrite_reply(&frame);
    }
}

fn rewrite_request(frame: &Bytes, message: Message<'_>) {
    let mut out = BytesMut::new();
    match message {
        Message::Query(sql) => frontend::query(&mut out, sql),
        Message::Parse { name, sql, types } => frontend::parse(&mut out, name, sql, types.into_iter()),
        Message::Describe(subject, name) => frontend::describe(&mut out, subject, name),
        Message::Close(subject, name) => frontend::close(&mut out, subject, name),
        Message::Bind(bind) => {
            frontend::bind(&mut out, bind.portal, bind.statement, &bind.parameters, &bind.result_formats, |_, _| {});
            let out = out.freeze();
            let Ok(Message::Bind(again)) = Message::decode(&out) else { panic!("a Bind was not read back") };
            return assert_eq!((again.parameters, again.result_formats), (bind.parameters, bind.result_formats));
        }
        _ => return,
    }
    assert_eq!(out, frame);
}

fn rewrite_reply(frame: &Bytes) {
    let (body, mut out) = (&frame[HEADER_BYTES..], BytesMut::new());
    if let Ok(columns) = backend::columns(body) {
        backend::row_description(&mut out, &columns, &[]);
        assert_eq!(backend::columns(&out.split()[HEADER_BYTES..]), Ok(columns));
    }
    if let Ok(values) = backend::row_values(frame).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        backend::data_row(&mut out, values);
        assert!(body.starts_with(&out.split()[HEADER_BYTES..]));
    }
    let error = Error::from_body(body);
    backend::error(&mut out, &error);
    assert_eq!(Error::from_body(&out[HEADER_BYTES..]), error);
}

/// Tokens lie in order on character boundaries, and a statement cut out of its message has the same ones.
pub fn lexer(text: &str) {
    let Ok(lexed) = Lexed::new(text) else { return };
    let mut end = 0;
    for statement in lexed.statements() {
        for (at, token) in statement.tokens.iter().enumerate() {
            assert!(end <= token.start && token.start < token.end);
            end = token.end;
            check_value(&statement, at);
        }
        let alone = OwnedStatement::new(statement.sql()).expect("a statement is one statement");
        assert_eq!(spellings(&alone.statement()), spellings(&statement));
        // What reads the tokens next must not panic either.
        drop((shardwire_sql::command::Command::parse(&statement), shardwire_sql::parse::parse(&statement)));
    }
    assert!(lexed.comments().all(|comment| comment.starts_with("--") || comment.ends_with("*/")));
}

fn spellings<'a>(statement: &Statement<'a>) -> Vec<(Option<Kind>, &'a str)> {
    (0..statement.tokens.len()).map(|at| (statement.kind(at), statement.spelling(at))).collect()
}

/// A name or a string that the router quotes is read back as the same value.
fn check_value(statement: &Statement<'_>, at: usize) {
    _ = statement.parameter(at);
    if let Some(name) = statement.name(at).filter(|name| !name.is_empty()) {
        let quoted = OwnedStatement::new(&shardwire_sql::quote::name(&name)).expect("a quoted name is one token");
        assert_eq!(quoted.statement().name(0), Some(name));
    }
    if let Some(value) = statement.string(at)
        && let Ok(text) = str::from_utf8(&value)
    {
        let quoted = OwnedStatement::new(&shardwire_sql::quote::literal(text)).expect("a literal is one token");
        assert_eq!(quoted.statement().string(0).as_deref(), Some(&*value));
    }
}

/// The rows of COPY data do not depend on how it is cut into chunks, and a key that is written again reads the same.
/// The first two bytes choose the options and the size of a chunk.
pub fn copy(data: &[u8]) {
    let &[choice, chunk, ref data @ ..] = data else { return };
    let mut options = Options::of([Format::Text, Format::Csv, Format::Csv, Format::Binary][usize::from(choice & 3)]);
    if choice & 3 == 2 {
        (options.delimiter, options.quote, options.escape) = (b';', b'\'', b'\\');
    }
    let marker = if choice & 4 == 0 { EndMarker::Before18 } else { EndMarker::Since18 };
    let whole = split(&options, marker, data, data.len() + 1);
    assert_eq!(split(&options, marker, data, usize::from(chunk % 16) + 1), whole);
    if options.format == Format::Binary {
        return;
    }
    let (reader, first) = (FieldReader::new(&options, usize::from(choice >> 6), ""), FieldReader::new(&options, 0, ""));
    for raw in whole.iter().flatten().filter_map(|(_, row)| reader.raw(row)) {
        let CopyField::Value(value) = reader.decode(raw) else { continue };
        let mut written = Vec::new();
        put_field(&options, Some(&value), false, &mut written);
        assert_eq!(first.raw(&written).map(|raw| first.decode(raw)), Some(CopyField::Value(value)));
    }
}

/// Each row with its line number, and then any error.
fn split<'a>(
    options: &Options,
    marker: EndMarker,
    data: &'a [u8],
    chunk: usize,
) -> Vec<Result<(u64, &'a [u8]), Error>> {
    let mut splitter = Splitter::new(options, 2, marker, usize::MAX);
    let (mut start, mut end, mut rows) = (0, 0, Vec::new());
    loop {
        let step = splitter.next(&data[start..end.min(data.len())], end > data.len());
        match &step {
            Ok(NextRow::Row(row) | NextRow::LastRow(row)) => {
                rows.push(Ok((splitter.line(), &data[start..][..row.body])));
                start += row.length;
            }
            Ok(NextRow::Incomplete) if end > data.len() => panic!("more data is wanted after the end"),
            Ok(NextRow::Incomplete) => end += chunk,
            Ok(NextRow::End) => {}
            Err(error) => rows.push(Err(error.clone())),
        }
        if !matches!(step, Ok(NextRow::Row(_) | NextRow::Incomplete)) {
            return rows;
        }
    }
}

/// Prints a line of JSON for each of the texts between zero bytes: the start, end, kind and value of each token, or
/// `null` if the text is rejected. `fuzz/compare_lexer.py` holds that against Postgres's own scanner.
pub fn print_tokens(texts: &str) {
    let describe = |statement: Statement<'_>| {
        let value = |at| statement.string(at).map(hex::encode).or_else(|| Some(hex::encode(&*statement.name(at)?)));
        let tokens = statement.tokens.iter().enumerate();
        Vec::from_iter(tokens.map(|(at, token)| (token.start, token.end, format!("{:?}", token.kind), value(at))))
    };
    for text in texts.split('\0') {
        let tokens = Lexed::new(text).ok().map(|lexed| Vec::from_iter(lexed.statements().flat_map(describe)));
        println!("{}", serde_json::json!(tokens));
    }
}
