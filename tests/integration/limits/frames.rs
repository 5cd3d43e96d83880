use super::Setup;
use crate::support::{Frame, Wire, frame};

#[tokio::test]
async fn an_absurd_frame_length_or_type_closes_the_connection() {
    let setup = Setup::new(|config| config).await;
    let headers = [(b'Q', 0x7fff_ffff, "54000"), (b'B', u32::MAX, "08P01"), (b'P', 3, "08P01"), (b'?', 4, "08P01")];
    for (tag, length, code) in headers {
        let mut wire = setup.router.wire().await;
        wire.send_bytes(&[&[tag][..], &length.to_be_bytes()].concat()).await;
        let replies = wire.until("").await;
        assert_eq!(frame::error_code(&replies).as_deref(), Some(code), "{length}");
    }
    setup.assert_unharmed("frame lengths").await;
}

#[tokio::test]
async fn a_message_may_be_as_long_as_max_message_bytes() {
    let setup = Setup::new(|config| config.server("max_message_bytes = 100000")).await;
    let mut wire = setup.router.wire().await;
    let sql = |length| format!("SELECT length('{}')", "x".repeat(length));
    assert_eq!(frame::rows(&wire.query(&sql(99_000)).await), ["99000"]);
    let header = &frame::query(&sql(100_000)).encode()[..100];
    wire.send_bytes(header).await;
    assert_eq!(frame::error_code(&wire.until("").await).unwrap(), "54000");
}

#[tokio::test]
async fn a_length_that_is_only_announced_takes_no_memory() {
    let setup = Setup::new(|config| config).await;
    let mut wires = Vec::new();
    for _ in 0..20 {
        let mut wire = setup.router.wire().await;
        wire.send_bytes(&[&b"Q"[..], &(120u32 << 20).to_be_bytes(), b"SELECT"].concat()).await;
        wires.push(wire);
    }
    setup.assert_unharmed("announced lengths").await;
}

#[tokio::test]
async fn large_messages_share_one_limit_and_give_their_part_back() {
    let setup = Setup::new(|config| config.server("max_message_bytes = 20_000_000")).await;
    let message = frame::query(&format!("SELECT length('{}')", "x".repeat(19_000_000))).encode();
    let (most, last) = message.split_at(message.len() - 1);
    let mut wires = Vec::new();
    for _ in 0..4 {
        let mut wire = setup.router.wire().await;
        wire.send_bytes(most).await;
        wires.push(wire);
    }
    let (refusal, at, _) =
        futures_util::future::select_all(wires.iter_mut().map(|wire| Box::pin(wire.until("")))).await;
    assert!(frame::error_code(&refusal).is_none_or(|code| code == "53200"), "{refusal:?}");
    let mut wire = wires.swap_remove(usize::from(at == 0));
    drop(wires);
    wire.send_bytes(last).await;
    assert_eq!(frame::rows(&wire.until("Z").await), ["19000000"]);
    for _ in 0..4 {
        wire.send_bytes(&message).await;
        assert_eq!(frame::rows(&wire.until("Z").await), ["19000000"]);
    }
    setup.assert_unharmed("large messages").await;
}

#[tokio::test]
async fn a_malformed_body_is_an_error_and_the_session_goes_on() {
    let setup = Setup::new(|config| config).await;
    let mut wire = setup.router.wire().await;
    let bodies: [(u8, &[u8], &str); 6] = [
        (b'P', b"\0SELECT '\xff'\0\0\0", "22021"),
        (b'P', b"\0SELECT 1\0\xff\xff", "08P01"),
        (b'B', b"\0\0\0\0\xff\xff", "08P01"),
        (b'B', b"\0\0\0\0\0\x01\x7f\xff\xff\xff", "08P01"),
        (b'D', b"?\0", "08P01"),
        (b'E', b"unterminated", "08P01"),
    ];
    for (tag, body, code) in bodies {
        let replies = wire.exchange(&[Frame::new(tag, body), frame::sync()]).await;
        assert_eq!(frame::error_code(&replies).as_deref(), Some(code), "{}", body.escape_ascii());
    }
    let query = Frame::new(b'Q', b"SELECT * FROM notes WHERE shard_key = '\xc3\x28'\0");
    assert_eq!(frame::error_code(&wire.exchange(&[query]).await).unwrap(), "22021");
    let parse = frame::parse("", "INSERT INTO notes VALUES ($1), ('key0')", &[]);
    let request = [parse, frame::bind_with("", "", &[], &[Some(b"\xff")], &[]), frame::execute("", 0), frame::sync()];
    assert_eq!(frame::error_code(&wire.exchange(&request).await).unwrap(), "22021");
    assert_eq!(frame::rows(&wire.query("SELECT 1").await), ["1"]);
    setup.assert_unharmed("malformed bodies").await;
}

#[tokio::test]
async fn what_is_no_startup_message_closes_the_connection() {
    // So that a connection which the router merely waits on fails the test.
    let setup = Setup::new(|config| config.server("login_timeout_ms = 600000")).await;
    let greetings: [&[u8]; 6] = [
        b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"SSH-2.0-OpenSSH_9.2\r\n",
        b"\x7f\xff\xff\xff\0\x03\0\0",
        b"\xff\xff\xff\xff\0\x03\0\0",
        b"\0\0\0\0\0\0\0\0",
        b"\0\0\0\x0d\0\x03\0\0user\xff",
    ];
    for greeting in greetings {
        let mut wire = Wire::open("127.0.0.1", setup.router.port()).await;
        wire.send_bytes(greeting).await;
        assert!(["", "E"].contains(&&*frame::tags(&wire.until("").await)), "{}", greeting.escape_ascii());
    }
    setup.assert_unharmed("strange greetings").await;
}
