//! Tests of how many workers are used, and that batched streams lose and reorder no bytes.

use std::io::{Read, Write};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

#[test]
fn a_full_worker_brings_in_more_and_idle_ones_are_given_up() {
    assert_eq!(workers_needed(&[0.5]), 1);
    assert_eq!(workers_needed(&[0.9, 0.1]), 4);
    assert_eq!(workers_needed(&[0.4, 0.4]), 2);
    assert_eq!(workers_needed(&[0.2, 0.2]), 1);
}

/// Two workers: one with a ring, if the kernel allows that, and one whose ring has failed.
fn workers() -> [Handle; 2] {
    [start_worker(0, || Some(Ring::open().unwrap_or_default())), start_worker(1, || Some(Ring::default()))]
        .map(Result::unwrap)
}

fn crowd() {
    let pump = Pump::current().unwrap();
    while !pump.count_write() {}
    (0..100).for_each(|_| _ = pump.count_write());
}

/// The buffers are small, so that writes often find them full.
fn pair() -> (BatchedTcp, std::net::TcpStream) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let near = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (far, _) = listener.accept().unwrap();
    SockRef::from(&near).set_send_buffer_size(4096).unwrap();
    near.set_nonblocking(true).and(near.set_nodelay(true)).and(far.set_nodelay(true)).unwrap();
    (BatchedTcp::new(TcpStream::from_std(near).unwrap()), far)
}

async fn echo_once(stream: &mut BatchedTcp, random: &mut StdRng) {
    let mut sent = Vec::new();
    for _ in 0..random.random_range(1..20) {
        let longest = [10, 500, 5000][random.random_range(0..3)];
        let part: Vec<u8> = (0..random.random_range(1..longest)).map(|_| random.random()).collect();
        if random.random_bool(0.7) {
            crowd();
        }
        stream.write_all(&part).await.unwrap();
        sent.extend(part);
    }
    let mut echoed = vec![0; sent.len()];
    for part in echoed.chunks_mut(random.random_range(1..5000)) {
        stream.read_exact(part).await.unwrap();
    }
    assert!(echoed == sent);
}

#[tokio::test]
async fn many_streams_keep_their_bytes_in_order_as_they_move_between_workers() {
    let workers = workers();
    let converse = async |seed| {
        let (mut stream, far) = pair();
        std::thread::spawn(move || io::copy(&mut &far, &mut &far));
        let mut random = StdRng::seed_from_u64(seed);
        for _ in 0..10 {
            let stay = workers[random.random_range(0..2)].spawn(async move {
                if random.random_bool(0.7) {
                    stream.migrate().unwrap();
                }
                echo_once(&mut stream, &mut random).await;
                (stream, random)
            });
            (stream, random) = stay.await.unwrap();
        }
    };
    join_all((0..40).map(converse)).await;
}

#[tokio::test]
async fn a_slow_reader_gets_every_accepted_byte_before_the_stream_is_closed() {
    for worker in workers() {
        let (stream, far, accepted) = worker.spawn(fill()).await.unwrap();
        worker.spawn(async move { std::future::poll_fn(|cx| stream.poll_sent(cx)).await });
        assert_eq!(io::read_to_string(far).unwrap().len(), accepted);
    }
}

/// Writes to a new stream until it blocks. Returns both ends, and how many bytes the stream accepted.
async fn fill() -> (BatchedTcp, std::net::TcpStream, usize) {
    let (mut stream, far) = pair();
    let mut accepted = 0;
    loop {
        crowd();
        match tokio::time::timeout(Duration::from_millis(100), stream.write(&[7; 1000])).await {
            Ok(count) => accepted += count.unwrap(),
            Err(_) => return (stream, far, accepted),
        }
    }
}

#[tokio::test]
async fn accepted_bytes_reach_a_slow_reader_with_no_further_call() {
    for worker in workers() {
        let (_stream, mut far, accepted) = worker.spawn(fill()).await.unwrap();
        let mut received = vec![0; accepted];
        far.read_exact(&mut received).unwrap();
        assert!(received == vec![7; accepted]);
    }
}

#[tokio::test]
async fn last_words_are_sent_when_the_stream_is_dropped() {
    for worker in workers() {
        let part = worker.spawn(async {
            let (mut stream, far) = pair();
            crowd();
            stream.write_all(b"goodbye").await.unwrap();
            far
        });
        assert_eq!(io::read_to_string(part.await.unwrap()).unwrap(), "goodbye");
    }
}

#[tokio::test]
async fn a_peer_that_answers_and_leaves_is_heard_to_the_end() {
    let listen = async |_| {
        let (mut stream, mut far) = pair();
        std::thread::spawn(move || far.read_exact(&mut [0; 2]).and_then(|()| far.write_all(b"no")));
        crowd();
        stream.write_all(b"hi").await.unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        assert_eq!(answer, "no");
        while stream.write_all(b"anyone?").await.is_ok() {
            crowd();
        }
    };
    for worker in workers() {
        worker.spawn(join_all((0..8).map(listen))).await.unwrap();
    }
}
