//! A link that adds 1 ms to each round trip. It uses threads, because tokio's timers are no finer than that.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

const DELAY: Duration = Duration::from_millis(1);

/// Returns the port that leads to `upstream`.
pub fn before(upstream: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || relay(&client, &TcpStream::connect(("127.0.0.1", upstream))?));
        }
    });
    port
}

fn relay(mut client: &TcpStream, mut server: &TcpStream) -> io::Result<()> {
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (sender, requests) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            _ = io::copy(&mut server, &mut client);
            client.shutdown(Shutdown::Both)
        });
        scope.spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(length @ 1..) = client.read(&mut buffer) {
                _ = sender.send((Instant::now() + DELAY, buffer[..length].to_vec()));
            }
        });
        for (due, bytes) in requests {
            thread::sleep(due - Instant::now());
            _ = server.write_all(&bytes);
        }
        server.shutdown(Shutdown::Both)
    })
}
