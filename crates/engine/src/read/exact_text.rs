//! Keeps the values that move between shards as text from changing on the way.

use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::wire::Reader;
use shardwire_planner::Transport;
use shardwire_txn::transaction::Transaction;

/// Gives no row if floats are rounded.
const NUMBER_SETTINGS: &str = "SELECT pg_catalog.current_setting('lc_monetary') \
    WHERE pg_catalog.current_setting('extra_float_digits')::pg_catalog.int4 > 0";

/// Refuses the settings under which the text that shards print would not read back as the same values.
pub async fn check_settings(transport: &Transport, txn: &mut Transaction) -> Result<()> {
    let styles = transport.styles();
    if styles.dates
        && txn
            .settings()
            .given_or_reported("DateStyle")
            .is_some_and(|style| !style.to_ascii_lowercase().contains("iso"))
    {
        return Err(Error::refused(
            "arrays of dates or timestamps cannot be moved between shards unless DateStyle is ISO",
            "SET DateStyle = ISO.",
        ));
    }
    // These may be defaults of a role or a database, which only the shards know.
    let mut first = None;
    for shard in txn.held().iter().filter(|_| styles.numbers) {
        txn.join_one(shard, Access::Read).await?;
        let rows = txn.query(shard, NUMBER_SETTINGS, &[]).await?.rows;
        if rows.is_empty() || *first.get_or_insert_with(|| rows.clone()) != rows {
            return Err(Error::refused(
                "an array or an extension's type cannot be moved between shards without rounding under these settings",
                "SET extra_float_digits = 1, and give all shards the same lc_monetary.",
            ));
        }
    }
    Ok(())
}

/// Writes a binary `real[]` or `double precision[]` as text that has its bounds and all its digits.
pub fn float_array(binary: &[u8]) -> Result<String> {
    let mut reader = Reader(binary);
    let (dimensions, _has_nulls, _element_type) = (reader.i32()?, reader.i32()?, reader.u32()?);
    let (mut text, mut lengths) = (String::new(), Vec::new());
    for _ in 0..dimensions {
        let (length, lower) = (i64::from(reader.i32()?), i64::from(reader.i32()?));
        text += &format!("[{lower}:{}]", lower + length - 1);
        lengths.push(length);
    }
    if lengths.is_empty() {
        return Ok("{}".into());
    }
    text.push('=');
    // A brace opens or closes wherever the number of elements so far is a multiple of one of these.
    let strides: Vec<i64> = (0..lengths.len()).map(|at| lengths[at..].iter().product()).collect();
    let braces = |elements: i64| strides.iter().filter(|&&stride| elements % stride == 0).count();
    for at in 0..strides[0] {
        text.extend((at > 0).then_some(','));
        text.extend(std::iter::repeat_n('{', braces(at)));
        text += &match reader.value()? {
            None => "NULL".into(),
            Some(value) => float(value).ok_or_else(|| Error::protocol("a shard sent a malformed array of floats"))?,
        };
        text.extend(std::iter::repeat_n('}', braces(at + 1)));
    }
    Ok(text)
}

fn float(binary: &[u8]) -> Option<String> {
    Some(match binary.try_into() {
        Ok(single) => format!("{:e}", f32::from_be_bytes(single)),
        Err(_) => format!("{:e}", f64::from_be_bytes(binary.try_into().ok()?)),
    })
}
