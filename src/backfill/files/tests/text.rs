use std::io::Write;
use std::time::{Duration, SystemTime};

use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;

pub fn gzip(text: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

fn zstd(text: &[u8]) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.include_checksum(true).unwrap();
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

fn texts() -> impl Strategy<Value = Vec<u8>> {
    let long = "{\"long\":\"éééééééééééééééé\"}";
    let pieces = [
        "\n",
        "\n",
        "\r\n",
        "\r",
        "\u{feff}",
        " \t      ",
        "{}",
        "1",
        long,
    ];
    vec(select(pieces.to_vec()), 0..30).prop_map(|pieces| pieces.concat().into_bytes())
}

proptest! {
    #![proptest_config(seeded(250))]

    #[test]
    fn every_line_is_read_once_however_a_file_is_split_packed_and_resumed(
        text in texts(),
        packing in 0..4,
        (member_bytes, split_bytes) in (1..200_usize, prop_oneof![1..8_u64, 8..200_u64]),
        (chunk_bytes, line_bytes, skip) in (prop_oneof![1..40_usize, 40..400_usize], 1..60_usize, 0..5_u64),
    ) {
        let content = match packing {
            0 => text.chunks(member_bytes).flat_map(gzip).collect(),
            1 => text.chunks(member_bytes).flat_map(zstd).collect(),
            _ => text.clone(),
        };
        let (home, stores) = (TempDir::new().unwrap(), stores(&[]));
        let file = written(&home, "events", &content);
        let limits = ReadLimits { chunk_bytes, line_bytes, ..ROOMY };
        let expected = lines_of(&text, line_bytes);
        prop_assert_eq!(read(&stores, &file, split_bytes, limits).unwrap(), expected);

        let (kind, spans) = stores.split(&file, split_bytes).unwrap();
        for span in spans {
            let part = (&file, kind, span);
            let before = stores.lines_before(&file, kind, span).unwrap();
            let mut rest = read_span(&stores, part, 0, ReadLimits { line_bytes, ..ROOMY }).unwrap();
            rest.retain(|line| line.0 > before + skip);
            prop_assert_eq!(read_span(&stores, part, skip, limits).unwrap(), rest);
        }
    }
}

#[test]
fn an_archive_that_is_cut_or_altered_anywhere_is_never_a_short_or_wrong_load() {
    let (home, stores, text) = (TempDir::new().unwrap(), stores(&[]), records(6));
    let (first, second) = text.split_at(100);
    for (name, pack) in [("a.gz", gzip as fn(&[u8]) -> Vec<u8>), ("a.zst", zstd)] {
        let whole = [pack(first), pack(second)].concat();
        let load = |content: &[u8]| read(&stores, &written(&home, name, content), 1, ROOMY);
        // What ends with a member is a whole archive.
        for length in (0..whole.len()).filter(|length| *length != pack(first).len()) {
            let error = load(&whole[..length]).unwrap_err();
            assert!(error.fault == FileFault::Damaged, "{error}");
        }
        for at in 0..whole.len() {
            let mut altered = whole.clone();
            altered[at] ^= 0x10;
            if let Ok(lines) = load(&altered) {
                assert_eq!(lines, lines_of(&text, usize::MAX), "{name} at {at}");
            }
        }
        assert!(load(&[&whole[..], b"and then some text\n"].concat()).is_err());
        assert_eq!(load(&pack(b"")).unwrap(), []);
    }
    let cut = [gzip(&records(500)), gzip(b"{}\n")[..5].to_vec()].concat();
    let (count, error) = stop_of(&stores, &written(&home, "b.gz", &cut));
    assert_eq!(count, 500);
    assert_says(
        &error,
        "b.gz cannot be read near line 501: the archive is cut off",
    );
    for mut content in [gzip(&records(20_000)), zstd(&records(20_000))] {
        let tail = content.len() * 3 / 4;
        content[tail..].fill(0xff);
        let (count, error) = stop_of(&stores, &written(&home, "c", &content));
        assert!(count > 10_000, "{count}");
        assert_says(&error, &format!("near line {}:", count + 1));
    }
}

#[test]
fn what_is_not_json_lines_is_named() {
    let (home, stores) = (TempDir::new().unwrap(), stores(&[]));
    let tar = [&[b'a'; 5][..], &[0; 252], b"ustar\0"].concat();
    let mut wide = zstd::Encoder::new(Vec::new(), 1).unwrap();
    wide.window_log(27).unwrap();
    wide.write_all(b"{}\n").unwrap();
    let wide = wide.finish().unwrap();
    let cases: [(&str, &[u8], &str); 10] = [
        ("a", b"BZh91AY&SY", "it is compressed with bzip2"),
        ("a", b"\xff\xfe{\0}\0", "it is UTF-16"),
        ("a", b"{\0}\0\n\0", "it is UTF-16"),
        ("a", b"\0\0\0\x09", "it is not text"),
        ("a.GZ", b"{}\n", "does not start as a .gz file does"),
        (
            "a.zst",
            &gzip(b"{}\n"),
            "does not start as a .zst file does",
        ),
        ("a.parquet", b"", "it is empty"),
        ("a.tgz", &gzip(&tar), "what it holds is a tar archive"),
        ("a", &gzip(&gzip(b"{}\n")), "compressed once more"),
        ("a", &wide, "window is larger than a reader's 8.0 MiB"),
    ];
    for (name, content, words) in cases {
        let error = read(&stores, &written(&home, name, content), 9, ROOMY).unwrap_err();
        assert_says(&error, words);
    }
    let memory = 128 << 20;
    let lines = read(
        &stores,
        &written(&home, "a", &wide),
        9,
        ReadLimits { memory, ..ROOMY },
    );
    assert_eq!(lines.unwrap(), [(1, b"{}".to_vec(), false)]);
}

#[test]
fn no_line_of_a_changed_file_is_handed_out() {
    let (home, stores, text) = (TempDir::new().unwrap(), stores(&[]), records(20_000));
    let changes: [fn(&File); 4] = [
        |file| fs::remove_file(&file.url).unwrap(),
        |file| fs::write(&file.url, "{}\n").unwrap(),
        |file| {
            let mut opened = fs::File::options().write(true).open(&file.url).unwrap();
            opened.write_all(&vec![b'x'; file.size as usize]).unwrap();
            let later = SystemTime::now() + Duration::from_secs(1);
            opened.set_modified(later).unwrap();
        },
        |file| {
            let other = format!("{}.new", file.url);
            fs::write(&other, "{}\n").unwrap();
            fs::rename(other, &file.url).unwrap();
        },
    ];
    for content in [gzip(&text), text.clone()] {
        for change in changes {
            let file = written(&home, "events", &content);
            let (kind, spans) = stores.split(&file, u64::MAX).unwrap();
            let reader = stores.open(&file, kind, spans[0], 0, ROOMY).unwrap();
            stores.check(&file).unwrap();
            change(&file);
            assert_stops_as_changed(&stores, &file, reader);
        }
    }
}
