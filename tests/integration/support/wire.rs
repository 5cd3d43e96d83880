//! A client that sends any frames and hides none of the replies. It talks to the router and to Postgres alike.

use bytes::{Buf, BytesMut};
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_postgres::config::Host;

use super::frame::{self, Frame};
use super::patiently;

const PROTOCOL_3_0: u32 = 3 << 16;
const CANCEL_REQUEST: u32 = 80_877_102;

pub struct Wire {
    stream: TcpStream,
    received: BytesMut,
    /// What the server sent in answer to the login, up to `ReadyForQuery` or an error.
    pub greeting: Vec<Frame>,
}

impl Wire {
    pub async fn connect(url: &str) -> Self {
        let wire = Self::login(url, PROTOCOL_3_0, &[]).await;
        assert!(frame::tags(&wire.greeting).ends_with('Z'), "the login failed: {:?}", wire.greeting);
        wire
    }

    /// Tries a login with this protocol version and more startup parameters. `greeting` tells how it went.
    pub async fn login(url: &str, version: u32, parameters: &[(&str, &str)]) -> Self {
        let config: tokio_postgres::Config = url.parse().unwrap();
        let Host::Tcp(host) = &config.get_hosts()[0] else { panic!("{url} has no TCP host") };
        let mut wire = Self::open(host, config.get_ports().first().copied().unwrap_or(5432)).await;
        let names = [("user", config.get_user().unwrap()), ("database", config.get_dbname().unwrap())];
        let pairs = names.iter().chain(parameters);
        let startup =
            pairs.fold(Frame::new(0, &version.to_be_bytes()), |f, (name, value)| f.string(name).string(value));
        wire.send_bytes(&startup.string("").encode()[1..]).await;
        wire.authenticate(config.get_password().unwrap_or_default()).await;
        wire
    }

    /// A connection on which nothing has been said.
    pub async fn open(host: &str, port: u16) -> Self {
        let stream = TcpStream::connect((host, port)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self { stream, received: BytesMut::new(), greeting: Vec::new() }
    }

    async fn authenticate(&mut self, password: &[u8]) {
        let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
        while let Some(frame) = self.receive().await {
            match (frame.tag, &frame.body[..]) {
                (b'R', [0, 0, 0, 10, ..]) => {
                    let mut first = Frame::new(b'p', &[]).string(SCRAM_SHA_256);
                    first.body.extend((scram.message().len() as u32).to_be_bytes().iter().chain(scram.message()));
                    self.send(&[first]).await;
                }
                (b'R', [0, 0, 0, 11, challenge @ ..]) => {
                    scram.update(challenge).unwrap();
                    self.send(&[Frame::new(b'p', scram.message())]).await;
                }
                (b'R', [0, 0, 0, 12, proof @ ..]) => scram.finish(proof).unwrap(),
                (b'Z' | b'E', _) => return self.greeting.push(frame),
                _ => self.greeting.push(frame),
            }
        }
    }

    pub async fn send(&mut self, frames: &[Frame]) {
        self.send_bytes(&frames.iter().map(Frame::encode).collect::<Vec<_>>().concat()).await;
    }

    /// Keeps reading while it writes, so a pipeline of any size cannot stall. A closed socket shows in `receive`.
    pub async fn send_bytes(&mut self, bytes: &[u8]) {
        let (mut reader, mut writer) = self.stream.split();
        let read = async { while reader.read_buf(&mut self.received).await.is_ok_and(|count| count > 0) {} };
        let exchange = async {
            tokio::select! {
                biased;
                _ = writer.write_all(bytes) => {}
                () = read => {}
            }
        };
        patiently("the server to take what was sent", exchange).await;
    }

    /// The next frame, or None once the server has closed the connection. It is safe to cancel.
    pub async fn receive(&mut self) -> Option<Frame> {
        loop {
            let length = self.received.get(1..5).map(|mut length| length.get_u32() as usize + 1);
            if let Some(length) = length.filter(|&length| length <= self.received.len()) {
                let bytes = self.received.split_to(length);
                return Some(Frame::new(bytes[0], &bytes[5..]));
            }
            self.received.reserve(8192);
            patiently("a frame", self.stream.read_buf(&mut self.received)).await.ok().filter(|&count| count > 0)?;
        }
    }

    /// The frames up to and including the first with one of these tags, or up to the end of the connection.
    pub async fn until(&mut self, tags: &str) -> Vec<Frame> {
        let mut frames = Vec::new();
        while let Some(frame) = self.receive().await {
            let is_last = tags.contains(char::from(frame.tag));
            frames.push(frame);
            if is_last {
                break;
            }
        }
        frames
    }

    /// Sends frames, and returns the replies up to the first `ReadyForQuery`.
    pub async fn exchange(&mut self, frames: &[Frame]) -> Vec<Frame> {
        self.send(frames).await;
        self.until("Z").await
    }

    pub async fn query(&mut self, sql: &str) -> Vec<Frame> {
        self.exchange(&[frame::query(sql)]).await
    }

    /// Sends a cancel request for this connection, and waits until the server has dealt with it.
    pub async fn cancel(&self) {
        let key = self.greeting.iter().find(|frame| frame.tag == b'K').expect("the server gave no cancel key");
        let request = Frame::new(0, &[&CANCEL_REQUEST.to_be_bytes()[..], &key.body].concat());
        let server = self.stream.peer_addr().unwrap();
        let mut other = Self::open(&server.ip().to_string(), server.port()).await;
        other.send_bytes(&request.encode()[1..]).await;
        assert_eq!(other.receive().await, None);
    }
}
