//! A child process that serves HTTP on 127.0.0.1.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;

use reqwest::{Client, Method};

use super::eventually;

/// Dropping it kills the process.
pub struct Process {
    child: Child,
    log: PathBuf,
    pub port: u16,
    http: Client,
}

impl Process {
    /// Runs `command` with its output in the file `log`, and waits until it answers a request for
    /// `probe`.
    pub async fn start(mut command: Command, log: PathBuf, port: u16, probe: &str) -> Self {
        let output = File::create(&log).unwrap();
        command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output);
        let http = Client::builder().no_proxy().build().unwrap();
        let mut process = Self { child: command.spawn().unwrap(), log, port, http };
        eventually(async || {
            assert_eq!(process.child.try_wait().unwrap(), None, "{command:?} has ended");
            process.request(Method::GET, probe).await.map(drop).map_err(|error| error.to_string())
        })
        .await;
        process
    }

    pub async fn request(&self, method: Method, path: &str) -> reqwest::Result<String> {
        let request = self.http.request(method, format!("http://127.0.0.1:{}{path}", self.port));
        request.send().await?.error_for_status()?.text().await
    }

    pub async fn get(&self, path: &str) -> String {
        self.request(Method::GET, path).await.unwrap()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    /// Where Linux describes the process.
    pub fn proc(&self) -> PathBuf {
        PathBuf::from(format!("/proc/{}", self.child.id()))
    }

    /// What its descriptors refer to, as Linux names them. Elsewhere the list is empty.
    pub fn open_files(&self) -> Vec<PathBuf> {
        let descriptors = fs::read_dir(self.proc().join("fd")).into_iter().flatten().flatten();
        descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok()).collect()
    }

    /// Ends it with no chance to clean up.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let log = self.log();
            let lines = Vec::from_iter(log.lines());
            let end = lines[lines.len().saturating_sub(20)..].join("\n");
            eprintln!("The end of {}:\n{end}", self.log.display());
        }
    }
}

/// Ballista cannot listen on port 0, since it announces the number that it was given. These ports
/// are below those that the kernel picks for connections, and each is given out once, so that it
/// stays free until its process has started.
pub fn free_port() -> u16 {
    static GIVEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let port = 10_000 + (process::id() % 100 * 200 + GIVEN.fetch_add(1, Relaxed)) % 20_000;
        if TcpListener::bind(("127.0.0.1", port as u16)).is_ok() {
            return port as u16;
        }
    }
}
