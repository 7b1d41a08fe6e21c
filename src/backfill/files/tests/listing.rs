use std::os::unix::fs::symlink;

use super::super::Pattern;
use super::*;

/// The files that every store's listing is tried on.
pub const TREE: [&str; 16] = [
    "d/part-10.json",
    "d/part-2.json",
    "d/part-02.txt",
    "d/_SUCCESS",
    "d/.part-2.json.crc",
    "d/part-3.json._COPYING_",
    "d/_temporary/0/part-1.json",
    "d/_day=1/part-1.json",
    "d/out.json/part-0",
    "d/out.json/_raw/x",
    "d2/part-1.json",
    "odd/a b+c%20d=é.json",
    "odd/[1].json",
    "odd/é",
    "odd/x;y&z#1",
    "top.json",
];

pub fn assert_lists_the_tree(stores: &Stores, root: &str) {
    let whole = "d/_day=1/part-1.json d/out.json/part-0 d/part-2.json d/part-02.txt d/part-10.json";
    let cases = [
        ("d", whole),
        ("d/", whole),
        ("d/**", whole),
        ("d/*.json", "d/out.json/part-0 d/part-2.json d/part-10.json"),
        ("d/part-?.json", "d/part-2.json"),
        ("d/part-[!2]*", "d/part-02.txt d/part-10.json"),
        ("**/part-1.json", "d/_day=1/part-1.json d2/part-1.json"),
        ("{top.json,d{2,3}/*,t*}", "d2/part-1.json top.json"),
        ("d/*/", "d/_day=1/part-1.json d/out.json/part-0"),
        ("d/_SUCCESS", "d/_SUCCESS"),
        ("d/_temporary", "d/_temporary/0/part-1.json"),
        ("d/*/_raw", "d/out.json/_raw/x"),
        ("d/.*", "d/.part-2.json.crc"),
        ("odd/?", "odd/é"),
        ("odd/\\[1].json", "odd/[1].json"),
        ("odd/a b+c%20d=é.json", "odd/a b+c%20d=é.json"),
        ("odd/*[=&]*", "odd/a b+c%20d=é.json odd/x;y&z#1"),
        ("d/part", ""),
        ("top.json/*", ""),
        ("none/*", ""),
    ];
    for (pattern, expected) in cases {
        let files = list(stores, &format!("{root}/{pattern}")).unwrap();
        let names: Vec<_> = files.iter().map(|it| &it.url[root.len() + 1..]).collect();
        assert_eq!(names.join(" "), expected, "{pattern}");
        for (file, name) in files.iter().zip(names) {
            stores.check(file).unwrap();
            let lines = read(stores, file, 100, ROOMY).unwrap();
            assert_eq!(lines, [(1, name.as_bytes().to_vec(), false)]);
        }
    }
    let error = stores.list(&format!("{root}/d").parse().unwrap(), 4);
    assert_says(&error.unwrap_err(), "matches more than 4 files");
}

#[test]
fn patterns_find_local_files_in_natural_order() {
    let home = TempDir::new().unwrap();
    for name in TREE {
        let path = home.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, name).unwrap();
    }
    assert_lists_the_tree(&stores(&[]), home.path().to_str().unwrap());

    let here = std::env::current_dir().unwrap().join("Cargo.toml");
    for pattern in [
        "Cargo.t*",
        "./Cargo.toml",
        &format!("file://{}", here.display()),
    ] {
        let files = list(&stores(&[]), pattern).unwrap();
        assert_eq!(files[0].url, here.to_str().unwrap());
    }
}

#[test]
fn links_lead_to_each_file_once_and_a_broken_one_is_not_passed_over() {
    let home = TempDir::new().unwrap();
    let at = |name: &str| home.path().join(name).to_str().unwrap().to_owned();
    fs::create_dir(at("real")).unwrap();
    fs::write(at("real/a.json"), "{}").unwrap();
    symlink(at("real"), at("link")).unwrap();
    symlink(at("real"), at("real/circle")).unwrap();
    fs::write(at("elsewhere"), "{ }").unwrap();
    symlink(at("real/a.json"), at("real/0-latest.json")).unwrap();
    symlink(at("elsewhere"), at("real/b.json")).unwrap();
    symlink(at("nothing"), at("real/c.txt")).unwrap();
    let files = list(&stores(&[]), &at("link/*.json")).unwrap();
    let found: Vec<_> = files.into_iter().map(|it| (it.url, it.size)).collect();
    assert_eq!(found, [(at("link/a.json"), 2), (at("link/b.json"), 3)]);
    let error = list(&stores(&[]), &at("link")).unwrap_err();
    assert_says(&error, "c.txt cannot be read: it links to nothing");
    fs::write(at("two\nlines"), "{}").unwrap();
    let error = list(&stores(&[]), &at("two*")).unwrap_err();
    assert_says(&error, "control character");
}

#[test]
fn a_bad_pattern_is_explained_without_its_secrets() {
    let many = "{a,b}".repeat(10);
    let cases = [
        ("", "expected a path"),
        ("hdfs://namenode:8020/a", "webhdfs://"),
        ("ftp://me:hunter2@host/a", "no store that weir reads"),
        ("file://a", "three slashes"),
        ("s3://key:hunter2@bucket/a", "credentials go in"),
        ("s3://key:hunter2/x@bucket/a", "credentials go in"),
        ("https://me:hunter2@host/a", "credentials go in"),
        ("https://host/a?hunter2", "cannot have a query"),
        ("az://box/a?sv=1&sig=hunter2", "cannot have a query"),
        ("webhdfs://host/a?delegation=hunter2", "cannot have a query"),
        ("s3://*/a", "no wildcard"),
        ("s3://bucket/a/../b", ". or .."),
        ("a/{b,c", "not closed"),
        ("a/[b", "unclosed"),
        ("a/[é]", "only ASCII"),
        (&many, "more than 1000 paths"),
    ];
    for (text, words) in cases {
        let error = text.parse::<Pattern>().unwrap_err();
        assert_says(&error, words);
        assert!(!error.contains("hunter2"), "{error}");
    }
}
