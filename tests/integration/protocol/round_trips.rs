//! How often the router waits for a shard.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{Cluster, Config, Router, frame};

const MARK: &str = "note = 'counted'";

/// Counts the turns of the router on a connection, from the first time that it sends `MARK`.
async fn count_turns(mut router: TcpStream, shard: String, turns: Arc<AtomicUsize>) -> std::io::Result<()> {
    let mut shard = TcpStream::connect(shard).await?;
    let (mut request, mut reply) = (Vec::new(), Vec::new());
    let (mut is_marked, mut was_answered) = (false, true);
    loop {
        let read = tokio::select! {
            read = router.read_buf(&mut request) => read?,
            read = shard.read_buf(&mut reply) => read?,
        };
        if read == 0 {
            return Ok(());
        }
        is_marked |= String::from_utf8_lossy(&request).contains(MARK);
        turns.fetch_add(usize::from(is_marked && was_answered && !request.is_empty()), SeqCst);
        was_answered = request.is_empty();
        shard.write_all(&std::mem::take(&mut request)).await?;
        router.write_all(&std::mem::take(&mut reply)).await?;
    }
}

#[tokio::test]
async fn a_keyed_transaction_takes_one_round_trip_for_each_statement_and_none_for_begin() {
    let cluster = Cluster::new(2).await;
    let (mut urls, turns) = (cluster.urls(), Arc::<AtomicUsize>::default());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let shard = urls[1].split(['@', '/']).nth(3).unwrap().to_owned();
    urls[1] = urls[1].replace(&shard, &listener.local_addr().unwrap().to_string());
    let counter = Arc::clone(&turns);
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(count_turns(stream, shard.clone(), Arc::clone(&counter)));
        }
    });
    let router = Router::start(Config::new(&cluster).shards(&urls)).await;
    super::load(&router.connect().await).await;
    let mut wire = router.wire().await;
    let write = format!("UPDATE items SET {MARK} WHERE shard_key = '{}'", cluster.key_on(1));
    wire.query(&write).await;

    for is_simple in [true, false] {
        turns.store(0, SeqCst);
        for sql in ["BEGIN", &write, &write, "COMMIT"] {
            let (parse, bind) = (frame::parse("", sql, &[]), frame::bind("", "", &[]));
            let extended = [parse, bind, frame::describe_portal(""), frame::execute("", 0), frame::sync()];
            let replies = if is_simple { wire.query(sql).await } else { wire.exchange(&extended).await };
            assert_eq!(frame::error_code(&replies), None);
        }
        assert_eq!(turns.load(SeqCst), 3, "simple: {is_simple}");
    }
}
