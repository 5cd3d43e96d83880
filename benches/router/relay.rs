//! The floor: a proxy that copies bytes and understands none of them.

use tokio::net::{TcpListener, TcpStream};

/// The benchmark runs itself with this argument, so that the relay's CPU is a process's own.
pub const ARGUMENT: &str = "--relay";

pub async fn run(listen: &str, upstream: &str) {
    let listener = TcpListener::bind(listen).await.unwrap();
    loop {
        let (mut client, _) = listener.accept().await.unwrap();
        let mut server = TcpStream::connect(upstream).await.unwrap();
        client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
    }
}
