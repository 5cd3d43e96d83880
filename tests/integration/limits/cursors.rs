use super::Setup;
use crate::support::Sql;

/// 100 rows of about 5 kB, and every tenth of 50 kB.
const WIDE: &str = "SELECT id, repeat('x', CASE id % 10 WHEN 0 THEN 50000 ELSE 5000 END) FROM notes ORDER BY id";

#[tokio::test]
async fn held_cursors_outgrow_the_memory_budget_and_leave_room_for_other_statements() {
    let setup = Setup::new(|config| config.server("gather_bytes_per_router = 200000")).await;
    let client = setup.router.connect().await;
    for number in 0..20 {
        client.run(&format!("DECLARE c{number} SCROLL CURSOR WITH HOLD FOR {WIDE}")).await;
    }
    assert_eq!(
        setup.bystander.value("SELECT length(string_agg(repeat('x', 500), '' ORDER BY id)) FROM notes").await,
        "50000"
    );
    let all = client.rows(WIDE).await;
    for cursor in ["c0", "c19"] {
        let fetch = async |direction: &str| client.rows(&format!("FETCH {direction} FROM {cursor}")).await;
        assert!(fetch("37").await == all[..37]);
        assert!(fetch("ALL").await == all[37..]);
        assert!(fetch("BACKWARD 95").await.iter().eq(all[5..].iter().rev()));
        assert!(fetch("ABSOLUTE 60").await == all[59..60]);
        assert!(fetch("ABSOLUTE 101").await.is_empty());
    }
}

#[tokio::test]
async fn closing_a_cursor_frees_its_share_of_the_temporary_files() {
    let setup =
        Setup::new(|config| config.server("gather_bytes_per_statement = 1000\ntemp_file_bytes = 1500000")).await;
    let client = setup.router.connect().await;
    client.run(&format!("DECLARE first CURSOR WITH HOLD FOR {WIDE}")).await;
    let second = format!("DECLARE second CURSOR WITH HOLD FOR {WIDE}");
    let error = client.error(&second).await;
    assert!(error.code().code() == "53400" && error.message().contains("temp_file_bytes"), "{error}");
    client.run("CLOSE first").await;
    client.run(&second).await;
}

#[tokio::test]
async fn the_rows_that_paused_cursors_hold_count_against_the_budget() {
    let setup = Setup::new(|config| config.server("gather_bytes_per_router = 1000000")).await;
    let client = setup.router.connect().await;
    let declare = |count| (0..count).map(|n| format!("DECLARE c{n} CURSOR FOR {WIDE}; MOVE c{n};")).collect::<String>();
    assert_eq!(client.code(&declare(60)).await, "54000");
    client.run(&declare(2)).await;
}
