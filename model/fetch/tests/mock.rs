//! A hub on a local port, with one repository. Like the real one it pages its listing and redirects
//! downloads, and it can be told to misbehave.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

pub const REPOSITORY: &str = "owner/repo";
const PAGE_FILES: usize = 3;

#[derive(Clone, Copy)]
pub enum Fault {
    /// Hang up after this many bytes of the body.
    Cut(usize),
    Status(u16),
    IgnoreRange,
    FlipByte,
    /// The file is this long, whatever the listing said.
    Resize(usize),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub from_byte: usize,
    pub token: Option<String>,
}

#[derive(Default)]
pub struct State {
    pub files: Vec<(String, Vec<u8>)>,
    /// Each download takes the next.
    pub faults: VecDeque<Fault>,
    /// Hang up on every request.
    pub is_down: bool,
    requests: Vec<Request>,
}

pub struct Mock {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn serve(files: Vec<(String, Vec<u8>)>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let request = read_request(&stream);
                let response = shared.lock().unwrap().answer(request, port);
                // A client may hang up first.
                let _ = stream.write_all(&response);
            }
        });
        Self { endpoint: format!("http://127.0.0.1:{port}"), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state().requests.clone()
    }

    /// The name and the first byte of each download so far.
    pub fn downloads(&self) -> Vec<(String, usize)> {
        let download =
            |request: Request| Some((request.path.strip_prefix("/storage/")?.to_owned(), request.from_byte));
        self.requests().into_iter().filter_map(download).collect()
    }
}

fn read_request(stream: &TcpStream) -> Request {
    let lines: Vec<_> =
        BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
    Request {
        path: lines[0].split(' ').nth(1).unwrap().replace("%20", " "),
        from_byte: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        token: header("authorization: Bearer ").map(str::to_owned),
    }
}

fn response(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

impl State {
    fn answer(&mut self, request: Request, port: u16) -> Vec<u8> {
        self.requests.push(request.clone());
        let listing = format!("/api/models/{REPOSITORY}/tree/main?recursive=true");
        if self.is_down {
            Vec::new()
        } else if let Some(cursor) = request.path.strip_prefix(&listing) {
            let first = cursor.strip_prefix("&cursor=").map_or(0, |first| first.parse().unwrap());
            let next = first + PAGE_FILES;
            let link = format!("link: <http://127.0.0.1:{port}{listing}&cursor={next}>; rel=\"next\"\r\n");
            let page: Value = self.files.iter().skip(first).take(PAGE_FILES).map(entry).collect();
            response(200, if next < self.files.len() { &link } else { "" }, page.to_string().as_bytes())
        } else if let Some(name) = request.path.strip_prefix(&format!("/{REPOSITORY}/resolve/main/")) {
            // The same listener, under the name of another host.
            response(
                302,
                &format!("location: http://localhost:{port}/storage/{}\r\n", name.replace(' ', "%20")),
                b"",
            )
        } else if let Some(name) = request.path.strip_prefix("/storage/") {
            self.download(name, request.from_byte)
        } else {
            response(401, "", b"")
        }
    }

    fn download(&mut self, name: &str, mut from_byte: usize) -> Vec<u8> {
        let mut bytes = self.files.iter().find(|(other, _)| other == name).unwrap().1.clone();
        let mut unsent = 0;
        match self.faults.pop_front() {
            Some(Fault::Status(status)) => return response(status, "", b""),
            Some(Fault::Cut(sent)) => unsent = bytes.len() - from_byte - sent,
            Some(Fault::IgnoreRange) => from_byte = 0,
            Some(Fault::FlipByte) => bytes[from_byte] ^= 1,
            Some(Fault::Resize(size)) => bytes.resize(size, 0),
            None => {}
        }
        let mut whole = response(if from_byte > 0 { 206 } else { 200 }, "", &bytes[from_byte..]);
        whole.truncate(whole.len() - unsent);
        whole
    }
}

fn entry((name, bytes): &(String, Vec<u8>)) -> Value {
    let hash: String = digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    json!({"type": "file", "path": name, "size": bytes.len(), "oid": hash[..40], "lfs": {"oid": hash}})
}
