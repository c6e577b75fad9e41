//! The two calls of Hugging Face's HTTP interface that a download needs: list a repository, read a file.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::error::{Error, Result};
use crate::files;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// Generous, since a caching mirror may be silent while it fetches a file itself.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
/// The delays double, so all of them together take 6 s.
const RETRIES: u32 = 6;

pub struct Hub {
    endpoint: String,
    token: Option<String>,
    agent: Agent,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct RemoteFile {
    #[serde(rename = "type")]
    kind: String,
    pub path: String,
    #[serde(default)]
    pub size: u64,
    /// Changes whenever the content does.
    pub oid: String,
    pub lfs: Option<LargeFile>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct LargeFile {
    #[serde(rename = "oid")]
    pub sha256: String,
}

impl Hub {
    /// The token goes to the endpoint's host alone, never to one that it redirects to.
    pub fn new(endpoint: &str, token: Option<String>) -> Self {
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds in a fraction of the time"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("terrace/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(READ_TIMEOUT));
        Self { endpoint: endpoint.trim_end_matches('/').to_owned(), token, agent: config.build().new_agent() }
    }

    /// Takes `HF_ENDPOINT` and `HF_TOKEN`, as Hugging Face's own tools do.
    pub fn from_env() -> Self {
        let variable =
            |name| Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty());
        Self::new(variable("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT), variable("HF_TOKEN"))
    }

    pub(crate) fn list(&self, repository: &str) -> Result<Vec<RemoteFile>> {
        let (mut listing, mut backoff) = (Vec::new(), Backoff::default());
        let mut next = Some(format!("{}/api/models/{repository}/tree/main?recursive=true", self.endpoint));
        while let Some(url) = &next {
            let error = match self.list_page(url) {
                Ok((page, after)) => {
                    listing.extend(page);
                    next = after;
                    continue;
                }
                // Only a busy server is waited for: with no network at all, the user should hear at once.
                Err(ureq::Error::StatusCode(429 | 500..)) if backoff.wait() => continue,
                Err(error) => error,
            };
            let (repository, endpoint) = (repository.to_owned(), self.endpoint.clone());
            return Err(match error {
                ureq::Error::StatusCode(401 | 403 | 404) => Error::NoSuchRepository { repository, endpoint },
                error => Error::Unreachable { repository, endpoint, cause: error.to_string() },
            });
        }
        listing.retain(|file| file.kind == "file" && files::is_plain_name(&file.path));
        Ok(listing)
    }

    /// A page of the listing, and the address of the next.
    fn list_page(&self, url: &str) -> Result<(Vec<RemoteFile>, Option<String>), ureq::Error> {
        let mut response = self.get(url, 0)?;
        let links = response.headers().get("link").and_then(|links| links.to_str().ok()).unwrap_or_default();
        let next = links.split(',').find(|link| link.contains("rel=\"next\"")).and_then(|link| {
            // A mirror passes on links to the original host, so only the path is taken.
            let address = link.split_once('>')?.0;
            Some(format!("{}{}", self.endpoint, &address[address.find("/api/")?..]))
        });
        let page =
            serde_json::from_slice(&response.body_mut().read_to_vec()?).map_err(std::io::Error::from)?;
        Ok((page, next))
    }

    pub(crate) fn file_url(&self, repository: &str, file: &RemoteFile) -> String {
        let escape = |byte: u8| match byte {
            b'-' | b'.' | b'_' | b'/' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => {
                char::from(byte).to_string()
            }
            _ => format!("%{byte:02X}"),
        };
        format!(
            "{}/{repository}/resolve/main/{}",
            self.endpoint,
            file.path.bytes().map(escape).collect::<String>()
        )
    }

    pub(crate) fn get(&self, url: &str, from_byte: u64) -> Result<Response<Body>, ureq::Error> {
        let mut request = self.agent.get(url);
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if from_byte > 0 {
            request = request.header("range", format!("bytes={from_byte}-"));
        }
        request.call()
    }
}

#[derive(Default)]
pub(crate) struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Sleeps before another try, or says that there have been enough.
    pub(crate) fn wait(&mut self) -> bool {
        self.failures += 1;
        let again = self.failures <= RETRIES;
        if again {
            std::thread::sleep(FIRST_RETRY_DELAY * (1 << (self.failures - 1)));
        }
        again
    }
}
