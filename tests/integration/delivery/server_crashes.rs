//! ClickHouse dies between logging an insert's token and committing its last part.

use crate::support::{
    Network, Sandbox, Scene, Server, Side, Step, assert_mentions, servers::token_log,
};

const COLUMNS: &str = "id UInt64, day Date, _partition UInt32, _offset UInt64";

#[test]
fn a_block_that_its_token_hides_is_written_again_or_blocks() {
    let mut server = Server::clickhouse();
    let scenes = [
        format!("({COLUMNS}) ENGINE ReplacingMergeTree(_offset) PARTITION BY day"),
        "(id UInt64) ENGINE MergeTree".to_owned(),
        format!("({COLUMNS}) ENGINE MergeTree PARTITION BY day"),
        "(id UInt64, day Date) ENGINE MergeTree PARTITION BY day".to_owned(),
    ]
    .map(|definition| {
        let sandbox = Sandbox::on_clickhouse(&server.url(), &[]);
        sandbox.sql(&format!("CREATE TABLE t {definition} ORDER BY id"));
        let scene = Scene::in_sandbox(sandbox, "t", 2, 30);
        scene.crash_at(Step::Insert, Side::Answer);
        scene
    });
    let folder = "SELECT data_paths[1] FROM system.tables WHERE database = currentDatabase()";
    let folders = scenes.each_ref().map(|scene| scene.sandbox.sql(folder));
    server.kill();
    for folder in folders {
        token_log::lose_last_part(server.home().join(folder));
    }
    server.restart();

    let [versioned, whole, traced, untraced] = &scenes;
    for (scene, table) in [(versioned, "t FINAL"), (whole, "t")] {
        assert!(scene.sandbox.count("t") < 30);
        scene.launch.drain();
        scene.sandbox.assert_ids(table, 0..30);
    }
    // Another writer's rows do not hide the gap from the lineage columns.
    let others = "INSERT INTO t SELECT number, '2026-01-01', 9, 0 FROM numbers(100)";
    traced.sandbox.sql(others);
    for scene in [traced, untraced] {
        let mut weir = scene.launch.start();
        let blocked = weir.wait_until_blocked(&scene.topic, 0, "in_doubt");
        assert_mentions(&blocked.message, &["restarted", "of its 30 rows"]);
        weir.stop();
        assert_eq!(scene.topic.committed(), [0, 0]);
        scene
            .sandbox
            .sql("ALTER TABLE t DELETE WHERE 1 SETTINGS mutations_sync = 2");
        scene.launch.assign(blocked.setting("=resend")).drain();
        scene.sandbox.assert_ids("t", 0..30);
    }
}

#[test]
fn a_redriven_block_that_its_token_hides_is_written_again_or_stops() {
    let mut server = Server::clickhouse();
    let redrives = [
        format!("({COLUMNS}) ENGINE ReplacingMergeTree(_offset) PARTITION BY day"),
        "(id UInt64) ENGINE MergeTree".to_owned(),
        format!("({COLUMNS}) ENGINE MergeTree PARTITION BY day"),
    ]
    .map(|definition| {
        let sandbox = Sandbox::on_clickhouse(&server.url(), &[]);
        sandbox.sql(&format!("CREATE TABLE t {definition} ORDER BY id"));
        sandbox.sql("ALTER TABLE t ADD CONSTRAINT closed CHECK id > 1000");
        let scene = Scene::in_sandbox(sandbox, "t", 2, 30);
        let run = scene.launch.set("WEIR_ON_ERROR", "dead-letter");
        run.set("WEIR_DEAD_LETTER_MAX_SHARE", "100%").drain();
        scene.sandbox.sql("ALTER TABLE t DROP CONSTRAINT closed");

        // The first insert is the journal's announcement, and the second has the rows.
        let (redrive, network) = (run.args(&["redrive"]), Network::new(&scene.sandbox));
        let [announcement, rows] = [(); 2].map(|()| network.hold(Step::Insert, Side::Answer));
        announcement.release();
        let mut weir = redrive.through(&network).start();
        rows.wait();
        weir.kill();
        let folder = "SELECT data_paths[1] FROM system.tables \
                      WHERE database = currentDatabase() AND name = 't'";
        (
            server.home().join(scene.sandbox.sql(folder)),
            scene,
            redrive,
        )
    });
    server.kill();
    for (folder, ..) in &redrives {
        token_log::lose_last_part(folder.clone());
    }
    server.restart();

    let [versioned, whole, (_, traced, redrive)] = &redrives;
    for ((_, scene, redrive), table) in [(versioned, "t FINAL"), (whole, "t")] {
        assert!(scene.sandbox.count("t") < 30);
        redrive.run().expect_code(0);
        scene.sandbox.assert_ids(table, 0..30);
        assert_eq!(scene.sandbox.count("weir_dead_letters"), 0);
    }
    // Another writer's rows do not hide the gap from the lineage columns.
    let sandbox = &traced.sandbox;
    sandbox.sql("INSERT INTO t SELECT number, '2026-01-01', 9, 0 FROM numbers(100)");
    let [_, report] = [(); 2].map(|()| redrive.run().expect_code(3).stdout);
    assert_mentions(&report, &["in doubt", "restarted", "of its 30 rows"]);
    assert_eq!(sandbox.count("weir_dead_letters"), 30);

    sandbox.sql("ALTER TABLE t DELETE WHERE 1 SETTINGS mutations_sync = 2");
    let resend = report
        .split_whitespace()
        .find(|word| word.ends_with("=resend"));
    redrive.assign(resend.unwrap()).run().expect_code(0);
    sandbox.assert_ids("t", 0..30);
}

#[test]
fn the_fault_run_tells_a_token_without_a_part_from_one_with() {
    let mut server = Server::clickhouse();
    let sandbox = Sandbox::on_clickhouse(&server.url(), &[]);
    sandbox.sql("CREATE TABLE t (id UInt64) ENGINE MergeTree ORDER BY id");
    sandbox.set_window("t", 10);
    let insert = "INSERT INTO t SETTINGS insert_deduplication_token = 'a' VALUES (1)";
    sandbox.sql(insert);
    let folder =
        sandbox.sql("SELECT data_paths[1] FROM system.tables WHERE database = currentDatabase()");
    server.kill();
    let (table, data) = (server.home().join(folder), server.home().join("data"));
    std::fs::create_dir(table.join("tmp_insert_all_2_2_0")).unwrap();
    assert_eq!(token_log::forget_tokens_without_parts(&data), 0);
    token_log::lose_last_part(table);
    assert_eq!(token_log::forget_tokens_without_parts(&data), 1);
    server.restart();
    sandbox.sql(insert);
    assert_eq!(sandbox.count("t"), 1);
}
