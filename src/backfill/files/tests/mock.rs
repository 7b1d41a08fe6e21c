//! A server with one file at every path, which speaks just enough HTTP and WebHDFS to misbehave.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

#[derive(Default)]
pub struct MockState {
    pub content: Vec<u8>,
    pub version: u32,
    pub is_gone: bool,
    pub ignores_conditions: bool,
    /// Every body breaks off after so many bytes.
    pub breaks_after: Option<usize>,
    /// The status of every answer, whose body repeats the request.
    pub fails_with: Option<u16>,
    /// The file is overwritten after an answer's headers are sent.
    pub changes_in_mid_answer: bool,
    pub ranges: Vec<Range<usize>>,
}

pub struct Mock {
    pub address: String,
    state: Arc<Mutex<MockState>>,
}

impl Mock {
    pub fn serving(content: &[u8]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self {
            address: listener.local_addr().unwrap().to_string(),
            state: Arc::default(),
        };
        mock.state().content = content.to_vec();
        let state = mock.state.clone();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let request = Request::read(&client);
                let answer = state.lock().unwrap().answer(&request);
                // A reader that is dropped hangs up.
                let _ = client.write_all(&answer);
            }
        });
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, MockState> {
        self.state.lock().unwrap()
    }
}

struct Request {
    text: String,
    /// The headers and the query.
    fields: HashMap<String, String>,
}

impl Request {
    fn read(client: &TcpStream) -> Self {
        let lines = BufReader::new(client).lines().map_while(Result::ok);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let text = lines.join(" ");
        let query = text
            .split(['?', '&', ' '])
            .filter_map(|it| it.split_once('='));
        let fields = query.chain(lines.iter().filter_map(|line| line.split_once(": ")));
        let fields = fields.map(|(name, value)| (name.to_lowercase(), value.to_owned()));
        let fields = fields.collect();
        Self { text, fields }
    }

    fn field(&self, name: &str) -> &str {
        self.fields.get(name).map_or("", String::as_str)
    }
}

fn head(status: u16, headers: &str, length: usize) -> Vec<u8> {
    let usual = "Connection: close\r\nLast-Modified: Tue, 02 Jan 2024 03:04:05 GMT";
    format!("HTTP/1.1 {status} X\r\n{usual}\r\n{headers}Content-Length: {length}\r\n\r\n").into()
}

fn whole(status: u16, body: &str) -> Vec<u8> {
    [head(status, "", body.len()), body.into()].concat()
}

fn exception(status: u16, name: &str, message: &str) -> Vec<u8> {
    let inner = serde_json::json!({"exception": name, "message": message});
    whole(status, &format!("{{\"RemoteException\":{inner}}}"))
}

impl MockState {
    fn answer(&mut self, request: &Request) -> Vec<u8> {
        let (size, version) = (self.content.len(), self.version);
        let (tag, condition) = (format!("\"{version}\""), request.field("if-match"));
        let tag_header = format!("ETag: {tag}\r\n");
        let number = |text: &str| text.parse::<usize>().unwrap();
        let is_unmet = !self.ignores_conditions && !["", &tag].contains(&condition);
        match (request.field("op"), self.fails_with) {
            _ if self.is_gone => exception(404, "FileNotFoundException", "gone"),
            ("", Some(status)) if request.text.starts_with("HEAD") => head(status, "", 0),
            ("", Some(status)) => whole(status, &format!("<Code>No</Code>{}", request.text)),
            (_, Some(status)) => exception(status, "No", &request.text),
            ("GETFILESTATUS", _) => {
                let facts = format!(r#""length":{size},"modificationTime":{version}"#);
                let status = format!(r#"{{"pathSuffix":"","type":"FILE",{facts}}}"#);
                whole(200, &format!("{{\"FileStatus\":{status}}}"))
            }
            ("OPEN", _) if request.field("node").is_empty() => {
                let target = request.text.split(' ').nth(1).unwrap();
                head(307, &format!("Location: {target}&node=1\r\n"), 0)
            }
            ("OPEN", _) => {
                let start = number(request.field("offset"));
                self.part(200, "", start..start + number(request.field("length")))
            }
            _ if is_unmet => whole(412, ""),
            _ if request.text.starts_with("HEAD") => head(200, &tag_header, size),
            _ => {
                let asked = &request.field("range")["bytes=".len()..];
                let (first, last) = asked.split_once('-').unwrap();
                let headers = format!("{tag_header}Content-Range: bytes {asked}/{size}\r\n");
                self.part(206, &headers, number(first)..number(last) + 1)
            }
        }
    }

    fn part(&mut self, status: u16, headers: &str, range: Range<usize>) -> Vec<u8> {
        self.ranges.push(range.clone());
        if self.changes_in_mid_answer {
            self.overwrite();
        }
        let sent = range.len().min(self.breaks_after.unwrap_or(usize::MAX));
        let body = &self.content[range.start..range.start + sent];
        [&head(status, headers, range.len())[..], body].concat()
    }

    /// With as many bytes, in lines of `x`.
    pub fn overwrite(&mut self) {
        let bytes = self.content.iter_mut();
        bytes.for_each(|byte| *byte = if *byte == b'\n' { b'\n' } else { b'x' });
        self.version += 1;
    }
}
