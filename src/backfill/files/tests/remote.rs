//! Faults that no real store makes on demand. Real S3 and HDFS are in `make test-stores`.

use super::mock::{Mock, MockState};
use super::*;

const SECRET: &str = "hunter2";
const SMALL: ReadLimits = ReadLimits {
    memory: 256 << 10,
    ..ROOMY
};

/// Runs `test` for every kind of store at once, each with a mock of its own.
fn on_every_store(content: &[u8], test: impl Fn(&Mock, &Stores, &File) + Sync) {
    let try_store = |url: &str| {
        let mock = Mock::serving(content);
        let endpoint = format!("http://{}", mock.address);
        let google = serde_json::json!({
            "private_key": "", "private_key_id": "", "client_email": "",
            "disable_oauth": true, "gcs_base_url": endpoint,
        });
        let stores = stores(&[
            ("AWS_ENDPOINT_URL", &endpoint),
            ("AWS_ACCESS_KEY_ID", "weir"),
            ("AWS_SECRET_ACCESS_KEY", SECRET),
            ("AWS_SESSION_TOKEN", SECRET),
            ("GOOGLE_SERVICE_ACCOUNT_KEY", &google.to_string()),
            ("AZURE_STORAGE_ENDPOINT", &endpoint),
            ("AZURE_STORAGE_ACCOUNT_NAME", "weir"),
            ("AZURE_STORAGE_SAS_KEY", &format!("sig={SECRET}")),
            ("HADOOP_DELEGATION_TOKEN", SECRET),
        ]);
        let url = url.replace("mock", &mock.address);
        let file = list(&stores, &url).unwrap().remove(0);
        assert_eq!(file.url, url);
        test(&mock, &stores, &file);
    };
    let urls = [
        "s3://bucket/a b",
        "gs://bucket/a",
        "az://box/a",
        "http://mock/a%20b",
        "webhdfs://mock/a b",
    ];
    std::thread::scope(|scope| {
        for url in urls {
            let thread = std::thread::Builder::new().name(url.to_owned());
            thread.spawn_scoped(scope, || try_store(url)).unwrap();
        }
    });
}

#[test]
fn a_remote_file_is_read_in_bounded_blocks_that_resume_where_they_break() {
    let text = records(6000);
    let expected = lines_of(&text, usize::MAX);
    for content in [text::gzip(&text), text] {
        on_every_store(&content, |mock, stores, file| {
            assert_eq!(read(stores, file, 100_000, SMALL).unwrap(), expected);
            mock.state().ranges.clear();
            mock.state().breaks_after = Some(50_000);
            assert_eq!(read(stores, file, u64::MAX, SMALL).unwrap(), expected);
            let ranges = &mock.state().ranges;
            assert!(ranges.iter().all(|range| range.len() <= SMALL.memory / 4));
            assert!(ranges.iter().any(|range| range.start == 50_000));
        });
    }
}

#[test]
fn no_line_of_a_changed_remote_file_is_handed_out() {
    let text = records(6000);
    let changes: [fn(&mut MockState); 4] = [
        |state| state.overwrite(),
        |state| state.is_gone = true,
        |state| {
            state.ignores_conditions = true;
            state.overwrite();
        },
        |state| state.changes_in_mid_answer = true,
    ];
    // An object store sends one version of an object to its end, so the last is not for those.
    for (change, is_for_objects) in changes.into_iter().zip([true, true, true, false]) {
        on_every_store(&text, |mock, stores, file| {
            if !is_for_objects && !file.url.contains(&mock.address) {
                return;
            }
            let (kind, spans) = stores.split(file, u64::MAX).unwrap();
            let mut reader = stores.open(file, kind, spans[0], 0, SMALL).unwrap();
            reader.next_chunk().unwrap().unwrap();
            change(&mut mock.state());
            assert_stops_as_changed(stores, file, reader);
        });
    }
}

#[test]
fn a_refusal_and_an_outage_are_told_apart_and_show_no_secret() {
    on_every_store(b"{}\n", |mock, stores, file| {
        for status in [400, 401, 403, 503] {
            mock.state().fails_with = Some(status);
            let error = stores.split(file, 1).unwrap_err();
            match status {
                503 => assert!(error.fault == FileFault::Unreachable, "{error}"),
                _ => assert!(error.fault == FileFault::Refused, "{error}"),
            }
            assert_says(&error, &file.url);
            assert_says(&error, "No");
            assert!(!format!("{error:?}").contains(SECRET), "{error}");
        }
        mock.state().fails_with = None;
        assert_eq!(read(stores, file, 1, SMALL).unwrap().len(), 1);
    });
}

#[test]
fn parquet_is_fetched_in_parts_that_fit_the_memory() {
    let content = parquet::from_clickhouse(
        "SELECT number AS id, hex(sipHash128(id)) AS noise FROM numbers(30000)",
        "output_format_parquet_data_page_size = 10000, output_format_parquet_max_dictionary_size = 0",
    );
    assert!(content.len() > 2 * SMALL.memory);
    let home = TempDir::new().unwrap();
    let expected = read(&stores(&[]), &written(&home, "a", &content), 1, ROOMY).unwrap();
    let mock = Mock::serving(&content);
    let stores = stores(&[]);
    let file = &list(&stores, &format!("http://{}/a", mock.address)).unwrap()[0];
    assert_eq!(read(&stores, file, 1, SMALL).unwrap(), expected);
    let lengths: Vec<_> = mock.state().ranges.iter().map(|it| it.len()).collect();
    assert!(lengths.iter().all(|length| *length <= SMALL.memory / 2));
    assert!(lengths.iter().sum::<usize>() < content.len() * 3 / 2);

    let (kind, spans) = stores.split(file, 1).unwrap();
    let mut reader = stores.open(file, kind, spans[0], 0, SMALL).unwrap();
    reader.next_chunk().unwrap().unwrap();
    mock.state().overwrite();
    assert_stops_as_changed(&stores, file, reader);
}
