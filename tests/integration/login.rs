//! TLS, the startup message and passwords, as clients meet them.

mod roles;

use tokio::process::Command;

use crate::support::frame::{self, Frame};
use crate::support::{
    Certificate, Cluster, Config, Router, Sql, Wire, authority, connect, issue, patiently, program, try_connect,
};

const PROTOCOL_3: u32 = 3 << 16;

/// What psql prints for `SELECT 1`, given these connection settings.
async fn psql(router: &Router, settings: &str) -> String {
    let port = router.port();
    let target = format!("host=localhost hostaddr=127.0.0.1 port={port} user=postgres password=secret dbname=app");
    let mut command = Command::new(program("psql").unwrap());
    let output = command.args(["-XAtc", "SELECT 1", &format!("{target} {settings}")]).output();
    let output = patiently("psql", output).await.unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap().trim().to_owned()
}

fn startup(version: u32, parameters: &[&str]) -> Vec<u8> {
    let packet = parameters.iter().fold(Frame::new(0, &version.to_be_bytes()), |packet, text| packet.string(text));
    packet.string("").encode()[1..].to_vec()
}

/// The frames that answer these first bytes, up to the end of the connection.
async fn last_words(router: &Router, bytes: &[u8]) -> Vec<Frame> {
    let mut wire = Wire::open("127.0.0.1", router.port()).await;
    wire.send_bytes(bytes).await;
    wire.until("").await
}

/// The salt and iteration count that a login under this name is challenged with.
async fn challenge(router: &Router, user: &str) -> String {
    let mut wire = Wire::open("127.0.0.1", router.port()).await;
    wire.send_bytes(&startup(PROTOCOL_3, &["user", user])).await;
    wire.receive().await.unwrap();
    let mut first = Frame::new(b'p', &[]).string("SCRAM-SHA-256");
    first.body.extend(b"\0\0\0\x0dn,,n=,r=nonce");
    wire.send(&[first]).await;
    let reply = String::from_utf8(wire.receive().await.unwrap().body).unwrap();
    reply.split_once(",s=").unwrap().1.to_owned()
}

#[tokio::test]
async fn a_wrong_password_and_an_unknown_user_look_the_same() {
    let cluster = Cluster::new(1).await;
    let router = Router::start(Config::new(&cluster)).await;
    let mut told = Vec::new();
    for user in ["postgres", "stranger"] {
        let wire = Wire::login(&router.url_as(user, "hunter2", "app"), PROTOCOL_3, &[]).await;
        assert_eq!(frame::error_code(&wire.greeting).unwrap(), "28P01");
        let salt = challenge(&router, user).await;
        assert_eq!(challenge(&router, user).await, salt);
        told.push((format!("{:?}", wire.greeting).replace(user, "USER"), salt.len()));
    }
    assert_eq!(told[0], told[1]);
    assert!(!router.log().contains("hunter2"));
}

#[tokio::test]
async fn a_verifier_stored_by_postgres_checks_the_password_and_is_not_one() {
    let cluster = Cluster::new(1).await;
    let verifier = (cluster.connect(0).await)
        .value(
            "BEGIN; SET LOCAL password_encryption = 'scram-sha-256'; CREATE ROLE login_stored PASSWORD 'pässword'; \
             SELECT rolpassword FROM pg_authid WHERE rolname = 'login_stored'; ROLLBACK",
        )
        .await;
    let user = format!("[[users]]\nname = \"ada\"\npassword = \"{verifier}\"");
    let router = Router::start(Config::new(&cluster).append(&user)).await;
    assert_eq!(connect(&router.url_as("ada", "p%C3%A4ssword", "app")).await.value("SELECT 1").await, "1");
    let as_password = format!("host=127.0.0.1 port={} dbname=app user=ada password='{verifier}'", router.port());
    assert_eq!(try_connect(&as_password).await.unwrap_err().code().unwrap().code(), "28P01");
}

#[tokio::test]
async fn libpq_verifies_the_certificate_and_binds_its_login_to_it() {
    let (cluster, certificate) = (Cluster::new(1).await, Certificate::new());
    let router = Router::start(Config::new(&cluster).server(&certificate.settings())).await;
    let strict = |root: &Certificate| format!("sslmode=verify-full sslrootcert={}", root.path("cert.pem").display());
    for binding in ["require", "disable"] {
        assert_eq!(psql(&router, &format!("{} channel_binding={binding}", strict(&certificate))).await, "1");
    }
    assert!(psql(&router, &strict(&Certificate::new())).await.contains("certificate verify failed"));
    assert_eq!(psql(&router, "sslmode=disable").await, "1");
}

#[tokio::test]
async fn libpq_logs_in_whatever_signed_the_certificate() {
    let cluster = Cluster::new(1).await;
    for (options, can_bind) in [
        ("-newkey rsa:2048 -sigopt rsa_padding_mode:pss -sha256", true),
        ("-newkey rsa:2048 -sigopt rsa_padding_mode:pss -sha384", true),
        ("-newkey rsa:2048 -sigopt rsa_padding_mode:pss -sha512", true),
        ("-newkey ec -pkeyopt ec_paramgen_curve:P-384 -sha384", true),
        ("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -sha224", false),
        ("-newkey ed25519", false),
    ] {
        let certificate = Certificate::by_openssl(options);
        let router = Router::start(Config::new(&cluster).server(&certificate.settings())).await;
        assert_eq!(psql(&router, "sslmode=require").await, "1", "{options}");
        assert_eq!(psql(&router, "sslmode=require channel_binding=require").await == "1", can_bind, "{options}");
        assert!(psql(&router, "sslmode=require password=wrong").await.contains("password authentication failed"));
    }
}

#[tokio::test]
async fn tls_can_be_required_and_is_declined_without_a_certificate() {
    let (cluster, certificate) = (Cluster::new(1).await, Certificate::new());
    let strict =
        Router::start(Config::new(&cluster).server(&certificate.settings()).server("tls_required = true")).await;
    assert_eq!(psql(&strict, "sslmode=require").await, "1");
    let refusal = Wire::login(&strict.url(), PROTOCOL_3, &[]).await.greeting;
    assert_eq!(frame::error_code(&refusal).unwrap(), "28000");

    let plain = Router::start(Config::new(&cluster)).await;
    assert_eq!(psql(&plain, "sslmode=prefer").await, "1");
    assert!(psql(&plain, "sslmode=require").await.contains("does not support SSL"));
}

#[tokio::test]
async fn newer_protocols_and_their_options_are_negotiated() {
    let cluster = Cluster::new(1).await;
    let router = Router::start(Config::new(&cluster)).await;
    let none: &[(&str, &str)] = &[];
    for (minor, options, counter_offer) in [
        (2, none, None),
        (9999, none, Some(&b"\0\x03\0\x02\0\0\0\0"[..])),
        (0, &[("_pq_.novelty", "on")], Some(b"\0\x03\0\0\0\0\0\x01_pq_.novelty\0")),
    ] {
        let mut wire = Wire::login(&router.url(), PROTOCOL_3 | minor, options).await;
        assert_eq!(wire.greeting.iter().find(|frame| frame.tag == b'v').map(|frame| &frame.body[..]), counter_offer);
        assert_eq!(frame::rows(&wire.query("SELECT 1").await), ["1"]);
    }
}

#[tokio::test]
async fn a_bad_opening_is_told_why_and_closed() {
    let cluster = Cluster::new(1).await;
    let router = Router::start(Config::new(&cluster)).await;
    let after_startup = |bytes: &[u8]| [&startup(PROTOCOL_3, &["user", "postgres"]), bytes].concat();
    for (bytes, code) in [
        (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(), "08P01"),
        (b"\0\0\0\0".to_vec(), "08P01"),
        (b"\0\0\0\x04".to_vec(), "08P01"),
        (b"\0\0\0\x07\0\x03\0".to_vec(), "08P01"),
        (b"\0\0\0\x08\0\x03\0\0".to_vec(), "08P01"),
        (b"\0\0\0\x08\x04\xd2\x16\x2e".to_vec(), "08P01"),
        (b"\0\0\0\0\0\x03\0\0".to_vec(), "08P01"),
        (b"\0\0\0\x0c\x04\xd2\x16\x2e\0\0\0\0".to_vec(), "08P01"),
        (startup(2 << 16, &["user", "postgres"]), "0A000"),
        (startup(PROTOCOL_3, &["database", "app"]), "28000"),
        (after_startup(b"p\x3f\xff\xff\xff"), "08P01"),
        (after_startup(&Frame::new(b'p', b"secret\0").encode()), "08P01"),
        (after_startup(&frame::query("SELECT 1").encode()), "08P01"),
    ] {
        let frames = last_words(&router, &bytes).await;
        assert_eq!(frame::error_code(&frames).as_deref(), Some(code), "{}", bytes.escape_ascii());
    }
    assert_eq!(router.connect().await.value("SELECT 1").await, "1");
}

#[tokio::test]
async fn client_certificates_are_checked_as_postgres_checks_them() {
    let (cluster, own, ours) = (Cluster::new(1).await, Certificate::new(), authority());
    std::fs::write(own.path("ca.pem"), ours.pem()).unwrap();
    let holder = |file: &str, name: &str, authority| {
        let ((certificate, key), path) = (issue(name, authority), own.path(file));
        std::fs::write(&path, certificate + &key).unwrap();
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
        format!("sslmode=require sslcert={0} sslkey={0}", path.display())
    };
    let theirs = authority();
    let (postgres, robot) = (holder("a", "postgres", &ours), holder("b", "robot", &ours));
    let foreign = holder("c", "postgres", &theirs);
    let config =
        Config::new(&cluster).server(&own.settings()).server(&format!("tls_client_ca = {:?}", own.path("ca.pem")));
    let config = config.append("[[users]]\nname = 'robot'\ncertificate = true");
    let (missing, misnamed, wrong) =
        ("requires a valid client certificate", "certificate authentication failed", "password authentication failed");
    let attempts = [
        (postgres.clone(), ["1", "1", "1"]),
        (format!("{postgres} password=wrong"), [wrong; 3]),
        ("sslmode=require".to_owned(), [missing, missing, "1"]),
        ("sslmode=disable".to_owned(), [missing, missing, "1"]),
        (robot.clone(), [misnamed, "1", "1"]),
        (format!("{robot} user=robot password=''"), ["1", "1", "1"]),
        (format!("{postgres} user=robot"), [misnamed, wrong, wrong]),
        ("sslmode=require user=robot".to_owned(), [missing, missing, wrong]),
        (foreign, ["SSL"; 3]),
    ];
    for (at, mode) in ["", "tls_client_cert = 'verify-ca'", "tls_client_cert = 'optional'"].into_iter().enumerate() {
        let router = Router::start(config.clone().server(mode)).await;
        for (settings, expected) in &attempts {
            let told = psql(&router, settings).await;
            let is_expected = if expected[at] == "1" { told == "1" } else { told.contains(expected[at]) };
            assert!(is_expected, "{mode}: {settings}: {told}");
        }
    }
}

#[tokio::test]
async fn a_revoked_client_certificate_is_refused() {
    let (cluster, own, ours) = (Cluster::new(1).await, Certificate::new(), authority());
    let (start, end) = (rcgen::date_time_ymd(2020, 1, 1), rcgen::date_time_ymd(2999, 1, 1));
    let revoked = rcgen::RevokedCertParams {
        serial_number: 2.into(),
        revocation_time: start,
        reason_code: None,
        invalidity_date: None,
    };
    let list = rcgen::CertificateRevocationListParams {
        this_update: start,
        next_update: end,
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: vec![revoked],
        key_identifier_method: rcgen::KeyIdMethod::Sha256,
    };
    std::fs::write(own.path("ca.pem"), ours.pem()).unwrap();
    std::fs::write(own.path("crl.pem"), list.signed_by(&ours).unwrap().pem().unwrap()).unwrap();
    let files = format!("tls_client_ca = {:?}\ntls_client_crl = {:?}", own.path("ca.pem"), own.path("crl.pem"));
    let router = Router::start(Config::new(&cluster).server(&own.settings()).server(&files)).await;
    for serial in [1, 2] {
        let (key, mut parameters) = (rcgen::KeyPair::generate().unwrap(), rcgen::CertificateParams::default());
        parameters.distinguished_name.push(rcgen::DnType::CommonName, "postgres");
        parameters.serial_number = Some(serial.into());
        let path = own.path("client.pem");
        std::fs::write(&path, parameters.signed_by(&key, &ours).unwrap().pem() + &key.serialize_pem()).unwrap();
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
        let told = psql(&router, &format!("sslmode=require sslcert={0} sslkey={0}", path.display())).await;
        assert_eq!(told == "1", serial == 1, "{told}");
    }
}
