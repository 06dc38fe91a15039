//! Reads lists, and the bodies of responses, within limits of size and time.

use std::time::Duration;

use http_body_util::BodyExt;
use kube::api::ListParams;
use kube::client::Body;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::servers::Server;
use super::{ApiError, with_causes};
use crate::source::decode::Encoded;
use crate::source::protobuf::{self, Decode, Malformed, Stream, message};

const PAGE_SIZE: u32 = 500;
/// The API server gives a list a minute, and so do we.
const PAGE_DEADLINE: Duration = Duration::from_secs(60);
const MAX_PAGE: usize = 512 << 20;

/// A list, read a page at a time. It asks for the latest version, unless `params` are changed.
pub(super) struct Pages<'a> {
    server: &'a Server,
    request: kube::core::Request,
    pub params: ListParams,
    pub prefers_protobuf: bool,
    pub version: String,
    /// One that is longer than a page, since the server's cache ignores the limit.
    unfinished: Option<Response>,
    finished: bool,
}

struct Response {
    body: Body,
    bytes: Vec<u8>,
    stream: Stream,
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    resource_version: String,
    r#continue: Option<String>,
}
message!(Metadata { 2 => resource_version, 3 => r#continue });

impl<'a> Pages<'a> {
    pub fn new(server: &'a Server, path: &str, field_selector: Option<String>) -> Self {
        Self {
            server,
            request: kube::core::Request::new(path),
            params: ListParams { field_selector, limit: Some(PAGE_SIZE), ..ListParams::default() },
            prefers_protobuf: false,
            version: String::new(),
            unfinished: None,
            finished: false,
        }
    }

    /// Each item is decoded alone, so that one which cannot be decoded does not fail its page.
    pub async fn next<T>(&mut self, decode: impl Fn(Encoded<'_>) -> T) -> Result<Option<Vec<T>>, ApiError> {
        if self.finished { Ok(None) } else { within(PAGE_DEADLINE, self.read(decode)).await.map(Some) }
    }

    async fn read<T>(&mut self, decode: impl Fn(Encoded<'_>) -> T) -> Result<Vec<T>, ApiError> {
        #[derive(Deserialize)]
        struct Page<'a> {
            metadata: Metadata,
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }
        let mut response = match self.unfinished.take() {
            Some(response) => response,
            None => {
                let body = self.server.send(self.request.list(&self.params), self.prefers_protobuf).await?;
                Response { body, bytes: Vec::new(), stream: Stream::default(), metadata: Metadata::default() }
            }
        };
        let (Response { body, bytes, stream, metadata }, mut items) = (&mut response, Vec::new());
        while read_more(body, bytes, MAX_PAGE).await? {
            if stream.has_begun() || bytes.starts_with(protobuf::MAGIC) {
                stream.read(bytes, |number, value| match number {
                    1 => metadata.merge(value),
                    2 => value.bytes().map(|item| items.push(decode(Encoded::Protobuf(item)))),
                    _ => Ok(()),
                })?;
            }
            if items.len() > PAGE_SIZE as usize {
                self.version.clone_from(&metadata.resource_version);
                self.unfinished = Some(response);
                return Ok(items);
            }
        }
        if !stream.has_begun() {
            let page: Page = serde_json::from_slice(bytes).map_err(|error| ApiError::Malformed(error.to_string()))?;
            items.extend(page.items.iter().flatten().map(|item| decode(Encoded::Json(item.get()))));
            *metadata = page.metadata;
        } else if !stream.is_whole() {
            return Err(Malformed::Short.into());
        }
        self.version = response.metadata.resource_version;
        self.params.continue_token = response.metadata.r#continue.filter(|token| !token.is_empty());
        self.finished = self.params.continue_token.is_none();
        Ok(items)
    }
}

/// Appends what arrives next. False at the end of the body.
pub(super) async fn read_more(body: &mut Body, bytes: &mut Vec<u8>, limit: usize) -> Result<bool, ApiError> {
    let Some(frame) = body.frame().await else { return Ok(false) };
    let frame = frame.map_err(|error| ApiError::Transport(format!("its answer broke off: {}", with_causes(&error))))?;
    if let Some(data) = frame.data_ref() {
        bytes.extend_from_slice(data);
    }
    if bytes.len() > limit {
        return Err(ApiError::Malformed(format!("it is larger than the limit of {} MiB", limit >> 20)));
    }
    Ok(true)
}

pub(super) async fn within<T>(limit: Duration, work: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    tokio::time::timeout(limit, work).await.unwrap_or(Err(ApiError::Silent(limit)))
}
